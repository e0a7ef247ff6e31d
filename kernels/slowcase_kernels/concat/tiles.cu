// cat for narrow inputs. A block copies its tile's part of every input to shared memory in aligned
// 16-byte words, then gathers whole output words from there.
//   Unit     the widest type that divides every width, pitch and address
//   Word     what a thread stores: at least four bytes
//   GROUPED  a tile is some columns of some rows, not whole rows
//   RAGGED   a group's rows may start or end inside a word

#include "concat/table.cuh"

constexpr u32 UNIT = sizeof(Unit), WORD = sizeof(Word), PARTS = WORD / UNIT;

// Neighbouring columns of one input. One more entry closes the last.
struct Piece {
    u32 start;  // in the output's row
    u32 input;
    u32 offset;  // in the input's row
    u32 pitch;
    u16 slot;    // in shared memory
    u16 stride;  // between rows there; equal to the pitch modulo 16, so that words stay aligned
};

struct Arguments {
    Divisor groups;
    u64 rows;
    u32 row_bytes, tile_rows;
    u32 period;      // rows after which output words fall on the same columns again
    u32 lanes_log2;  // of the threads that share the copying of one piece
    u32 pieces_at, groups_at, columns_slot, unused;
    Table table;
};

// Where a column's first row is in shared memory, and the step to its next.
struct alignas(4) Column {
    u16 slot, stride;
};

struct Tile {
    u64 first_row;
    u32 rows;
    u32 first_piece, end_piece;
    u32 start, width;  // of its columns, in bytes
};

DEVICE const u8* first_byte(const Arguments& args, const Piece& piece, u64 row) {
    return args.table.input(piece.input) + piece.offset + row * piece.pitch;
}

// Copies an aligned word, of which `bytes` are wanted. Near its input's end the rest could lie past the allocation,
// and compute-sanitizer counts even a shortened copy as 16 bytes.
DEVICE void fetch(u8* to, const u8* from, u32 bytes, bool near_end) {
    if (bytes >= 16 || !near_end) return copy_async(to, from, min(bytes, 16u));
#pragma unroll 1
    for (u32 byte = 0; byte < bytes; byte++) to[byte] = load_byte(from + byte);
}

// Starts the copies of a tile's pieces into shared memory.
DEVICE void stage(const Arguments& args, const Tile& tile, const Piece* pieces, u8* shared) {
    const u32 lanes = 1 << args.lanes_log2, lane = threadIdx.x & (lanes - 1);
    for (u32 p = tile.first_piece + (threadIdx.x >> args.lanes_log2); p < tile.end_piece;
         p += THREADS >> args.lanes_log2) {
        const Piece piece = pieces[p];
        const u32 width = pieces[p + 1].start - piece.start;
        const u8* first = first_byte(args, piece, tile.first_row);
        const u32 skip = (u64)first & 15;
        const bool near_end = UNIT < 16 && (tile.first_row + tile.rows + 16 > args.rows || piece.pitch == 0);
        if (piece.stride == piece.pitch) {  // one stretch, gaps and all
            const u32 end = skip + (tile.rows - 1) * piece.pitch + width;
            for (u32 byte = lane * 16; byte < end; byte += lanes * 16)
                fetch(shared + piece.slot + byte, first - skip + byte, end - byte, near_end);
            continue;
        }
        const u32 words = (width + 16 - UNIT + 15) / 16;
        for (u32 index = lane; index < tile.rows * words; index += lanes) {
            const u32 row = index / words, byte = index % words * 16;
            const u8* from = first + (u64)row * piece.pitch;
            const u32 row_skip = (u64)from & 15, end = row_skip + width;
            u8* to = shared + piece.slot + skip + row * piece.stride - row_skip;
            if (byte < end) fetch(to + byte, from - row_skip + byte, end - byte, near_end);
        }
    }
}

// These assemble a word from its one, two or four parts.
DEVICE Word gather(const u8* shared, const u32 (&slots)[1]) {
    return *(const Word*)(shared + slots[0]);
}
DEVICE u32 gather(const u8* shared, const u32 (&slots)[2]) {
    return __byte_perm(*(const u16*)(shared + slots[0]), *(const u16*)(shared + slots[1]), 0x5410);
}
DEVICE u32 gather(const u8* shared, const u32 (&slots)[4]) {
    const u32 low = __byte_perm(shared[slots[0]], shared[slots[1]], 0x40);
    return __byte_perm(low, __byte_perm(shared[slots[2]], shared[slots[3]], 0x40), 0x5410);
}

// Writes a tile to the output.
// A thread owns one word of the period. Its parts come from the same columns in every period, so the
// loop over periods only adds a constant to each address.
DEVICE void write(const Arguments& args, const Tile& tile, const Column* columns, const u8* shared) {
    const u32 row_words = (tile.width + (RAGGED ? WORD - UNIT : 0) + WORD - 1) / WORD;
    const u32 words = GROUPED ? args.period * row_words : args.period * args.row_bytes / WORD;
    const u32 periods = tile.rows / args.period, spare_rows = tile.rows - periods * args.period;
    const u64 period_bytes = (u64)args.period * args.row_bytes;
    for (u32 word = threadIdx.x; word < words; word += THREADS) {
        u32 row = GROUPED ? word / row_words : word * WORD / args.row_bytes;
        int column = GROUPED ? (word - row * row_words) * WORD : word * WORD - row * args.row_bytes;
        if (RAGGED) column -= (row * args.row_bytes + tile.start) % WORD;
        u8* out = args.table.out + (tile.first_row + row) * args.row_bytes + tile.start + column;

        u32 slots[PARTS], steps[PARTS];
        bool ours[PARTS], in_spare_rows[PARTS];
        for (u32 j = 0; j < PARTS; j++, column += UNIT) {
            if (!GROUPED && column == (int)tile.width) column = 0, row++;
            ours[j] = !RAGGED || (u32)column < tile.width;
            in_spare_rows[j] = ours[j] && row < spare_rows;
            const Column source = columns[ours[j] ? column / UNIT : 0];
            slots[j] = source.slot + row * source.stride;
            steps[j] = args.period * source.stride;
        }
        // begin: gather
#pragma unroll 4
        for (u32 period = 0; period < periods; period++, out += period_bytes) {
            const Word gathered = gather(shared, slots);
            if (ours[0] && ours[PARTS - 1]) store_unit(out, gathered);
#if RAGGED
            else
                for (u32 j = 0; j < PARTS; j++)
                    if (ours[j]) store_unit(out + j * UNIT, Unit(gathered >> 8 * UNIT * j));
#endif
            for (u32 j = 0; j < PARTS; j++) slots[j] += steps[j];
        }
        // end: gather
        if (spare_rows)
            for (u32 j = 0; j < PARTS; j++)
                if (in_spare_rows[j]) store_unit(out + j * UNIT, *(const Unit*)(shared + slots[j]));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) cat_tiles(const __grid_constant__ Arguments args) {
    u8* shared = dynamic_shared();
    const Piece* pieces = args.table.at<Piece>(args.pieces_at);
    u32 group = 0;
    Tile tile;
    tile.first_row = (u64)(GROUPED ? args.groups.divide(blockIdx.x, group) : blockIdx.x) * args.tile_rows;
    tile.rows = min((u64)args.tile_rows, args.rows - tile.first_row);
    tile.first_piece = args.table.at<u32>(args.groups_at)[group];
    tile.end_piece = args.table.at<u32>(args.groups_at)[group + 1];
    stage(args, tile, pieces, shared);

    // Find where each column lies in shared memory, while the copies are on their way.
    tile.start = pieces[tile.first_piece].start;
    tile.width = pieces[tile.end_piece].start - tile.start;
    Column* columns = (Column*)(shared + args.columns_slot);
    for (u32 column = threadIdx.x * UNIT; column < tile.width; column += THREADS * UNIT) {
        const Piece piece = pieces[search(pieces, tile.first_piece, tile.end_piece - 1, tile.start + column)];
        const u32 skip = (u64)first_byte(args, piece, tile.first_row) & 15;
        columns[column / UNIT] = {(u16)(piece.slot + skip + tile.start + column - piece.start), piece.stride};
    }
    wait_for_copies();
    __syncthreads();
    write(args, tile, columns, shared);
}
