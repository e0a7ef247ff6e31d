// A block's own copy of the grid, in shared memory.
//   CELLS   between the walls
//   COPIES  of each node's weight. With 32, every lane has a bank to itself, however the particles lie.
// Weights are whole numbers, so their sums do not depend on the order, and every GPU adds them natively.

#include "plasma/portable.cuh"

constexpr int NODES = CELLS + 1, LINE_COPIES = (COPIES + 3) / 4;
constexpr u32 ONE = 1 << 16;  // a particle's weight; so a block may hold 2^16 - 1 of them
constexpr u32 LOST = (CELLS + 1) * ONE;

struct alignas(16) Grid {
    double2 lines[CELLS + 2][LINE_COPIES];  // in each cell, the kick at x is line.x + line.y * x
    u32 weights[CELLS + 3][COPIES];
};

// Returns x in fixed point. A particle that has left flies on for ever, and maps to a spare cell with no field.
DEVICE u32 place(double x) {
    const bool inside = (u32)__double2hiint(x) < (u32)__double2hiint(CELLS);  // as 0 <= x < CELLS
    return inside ? __double2loint(x + 0x1.8p36) : LOST;  // that sum's last bit is 1 / ONE
}

// begin: deposit
DEVICE void deposit(Grid& grid, double x) {
    const u32 fixed = place(x), node = fixed / ONE, right = fixed % ONE;
    atomicAdd(&grid.weights[node][threadIdx.x % COPIES], ONE - right);
    atomicAdd(&grid.weights[node + 1][threadIdx.x % COPIES], right);
}
// end: deposit

DEVICE void push(const Grid& grid, double& x, double& v) {
    const double2 line = grid.lines[place(x) / ONE][threadIdx.x % LINE_COPIES];
    v += fma(line.y, x, line.x);
    x += v;
}

DEVICE void clear(Grid& grid) {
    for (int index = threadIdx.x; index < (CELLS + 3) * COPIES; index += THREADS)
        grid.weights[index / COPIES][index % COPIES] = 0;
}

// Sums and clears a node's copies. Neighbouring threads must start at different ones, and so in different banks.
DEVICE u32 collect(Grid& grid, int node, u32 start) {
    constexpr u32 WIDTH = COPIES / LINE_COPIES;
    struct alignas(4 * WIDTH) Word {
        u32 copy[WIDTH];
    };
    u32 sum = 0;
    for (int i = 0; i < LINE_COPIES; i++) {
        Word& word = ((Word*)grid.weights[node])[(start + i) % LINE_COPIES];
        const Word taken = word;
        word = {};
        for (u32 weight : taken.copy) sum += weight;
    }
    return sum;
}

// Works out each cell's kick as a line in x, from `field(node)`.
template <class Field>
DEVICE void draw_lines(Grid& grid, double kick, Field field) {
#pragma unroll 1
    for (int index = threadIdx.x; index < (CELLS + 2) * LINE_COPIES; index += THREADS) {
        const int cell = index / LINE_COPIES;
        const double left = cell <= CELLS ? kick * field(cell) : 0;
        const double slope = cell < CELLS ? kick * field(cell + 1) - left : 0;
        grid.lines[cell][index % LINE_COPIES] = make_double2(left - slope * cell, slope);
    }
}

// The direct solver. In one dimension the field is the charge to the left, less its mean between the walls.
struct Poisson {
    i64 sums[NODES];  // each node's charge, until `solve` sums them
    double mean;

    DEVICE void solve() {
        constexpr int SHARE = (CELLS + 31) / 32;  // one warp does it, each lane a few nodes
        if (threadIdx.x >= 32) return;
        const int first = threadIdx.x * SHARE;
        i64 own = 0, moment = 0;
        for (int i = 0; i < SHARE; i++)
            if (first + i < CELLS) moment += own += sums[first + i];
        if (first + SHARE < CELLS) moment += own * (CELLS - first - SHARE);
        i64 through = own;
        for (int distance = 1; distance < 32; distance *= 2) {
            const i64 charge = from_lower_lane(through, distance), more = from_lower_lane(moment, distance);
            if (threadIdx.x >= distance) through += charge, moment += more;
        }
        i64 running = through - own;
        for (int i = 0; i < SHARE; i++)
            if (first + i < CELLS) sums[first + i] = running += sums[first + i];
        if (threadIdx.x == 31) mean = moment * (1.0 / CELLS);
    }

    DEVICE double field(int node) const {
        const i64 both_sides = sums[node > 0 ? node - 1 : 0] + sums[node < CELLS ? node : CELLS - 1];
        return (0.5 * both_sides - mean) * (1.0 / ONE);
    }
};
