// cat for wide inputs: each thread writes aligned 16-byte words of the output, and finds their bytes.
//   ALIGNED  every word lies in one input, at an aligned address
//   STRIDED  some input needs more than a row pitch to describe it
//   EAGER    a word that straddles two inputs loads from both at once: less latency, more registers
//   Index    u32 where every offset fits in it, else u64
//   WORDS    words a thread, all loaded before the first is stored

#include "concat/table.cuh"

// An input's share of each output row. One more entry closes the last.
struct Segment {
    u64 start;
#if STRIDED
    u64 extent;        // bytes from the input's address to its end
    Divisor run;       // bytes that are contiguous
    Divisor sizes[3];  // the dimensions outside the run, innermost first; the outermost needs no size
    u64 strides[4];
#else
    u64 pitch;
#endif
};

struct Arguments {
    Divisor row;
    u64 last_row;
    u64 words;  // whole words, which start after `head` bytes and are followed by `tail`
    u32 head, tail;
    u32 inputs;
    u32 release_from;  // the first block that releases its sticky lines
    u32 segments_at, hints_at, hint_shift, unused;
    Table table;
};

struct Source {
    const u8* address;
    Index run;   // bytes from there on that follow each other in the output too
    Index left;  // bytes from there to the end of the input
};

struct Cursor {
    Index row, column;
    u32 input;
};

// Returns the row, column and input of a byte of the output.
DEVICE Cursor locate(const Arguments& args, Index position) {
    Cursor at;
    at.row = args.row.divide(position, at.column);
    u32 low = 0, high = args.inputs - 1;
    if (HINTED) {
        const u32* hint = args.table.at<u32>(args.hints_at) + (at.column >> args.hint_shift);
        low = hint[0], high = hint[1];
    }
    at.input = search(args.table.at<Segment>(args.segments_at), low, high, at.column);
    return at;
}

// Returns where that byte comes from.
DEVICE Source source_of(const Arguments& args, Cursor at) {
    const Segment* segment = args.table.at<Segment>(args.segments_at) + at.input;
    const u8* base = args.table.input(at.input);
    const Index start = segment->start, end = segment[1].start;
#if STRIDED
    Index within, digit;
    Index index = segment->run.divide(at.row * (end - start) + (at.column - start), within), offset = within;
    for (int axis = 0; axis < 3; axis++) {
        index = segment->sizes[axis].divide(index, digit);
        offset += digit * (Index)segment->strides[axis];
    }
    offset += index * (Index)segment->strides[3];
    return {base + offset, (Index)segment->run.value - within, (Index)segment->extent - offset};
#else
    const Index pitch = segment->pitch, run = end - at.column;
    return {base + (at.row * pitch + (at.column - start)), run,
            ((Index)args.last_row - at.row) * pitch + run};
#endif
}

// Steps over a run, into the next input or row if it ends this one.
DEVICE void advance(const Arguments& args, Cursor& at, Index run) {
    at.column += run;
    if (!STRIDED || at.column == (Index)args.table.at<Segment>(args.segments_at)[at.input + 1].start)
        at.input++;
    if (at.input == args.inputs) at = {at.row + 1, 0, 0};
}

// The aligned words that hold a source's bytes for positions `filled` to 15 of an output word.
struct Loaded {
    uint4 low, high;
    u32 skip;
};

DEVICE Loaded load_run(Source source, u32 filled) {
    Loaded loaded = {};
    if (ALIGNED) {
        loaded.low = STICKY ? load_sticky(source.address) : load_word(source.address);
        return loaded;
    }
    loaded.skip = ((u64)source.address - filled) & 15;
    const u8* low = source.address - filled - loaded.skip;
    const u32 begin = loaded.skip + filled, end = begin + (u32)min(source.run, (Index)(16 - filled));
    if (source.left >= 32) {
        if (begin < 16) loaded.low = STICKY ? load_sticky(low) : load_word(low);
        if (end > 16) loaded.high = load_word(low + 16);
    } else {
        // A whole word could reach past the end of the allocation.
#pragma unroll 1
        for (u32 byte = loaded.skip; byte < loaded.skip + 16;) {
            u32 next = 0;
            for (int i = 0; i < 4; i++, byte++)
                next |= (byte >= begin && byte < end ? load_byte(low + byte) : 0) << 8 * i;
            loaded.low = make_uint4(loaded.low.y, loaded.low.z, loaded.low.w, next);
        }
        loaded.skip = 0;
    }
    return loaded;
}

// Returns the first `count` bytes of `first`, then the rest of `second`.
DEVICE uint4 spliced(uint4 first, uint4 second, int count) {
    const auto pick = [count](u32 a, u32 b, int offset) {
        const u32 from_second = __funnelshift_lc(0, ~0u, max(count - offset, 0) * 8);
        return (a & ~from_second) | (b & from_second);
    };
    return make_uint4(pick(first.x, second.x, 0), pick(first.y, second.y, 4), pick(first.z, second.z, 8),
                      pick(first.w, second.w, 12));
}

extern "C" __global__ void __launch_bounds__(THREADS) cat_words(const __grid_constant__ Arguments args) {
    const Index words = args.words, first = (Index)blockIdx.x * (WORDS * THREADS) + threadIdx.x;
    Cursor at[WORDS];
    Source source[WORDS];
    Loaded loaded[WORDS], second[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        if (first + i * THREADS >= words) break;
        at[i] = locate(args, args.head + (first + i * THREADS) * 16);
        source[i] = source_of(args, at[i]);
        loaded[i] = load_run(source[i], 0);
        if (!EAGER || source[i].run >= 16) continue;
        Cursor after = at[i];
        advance(args, after, source[i].run);
        second[i] = load_run(source_of(args, after), source[i].run);
    }
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        if (first + i * THREADS >= words) break;
        // begin: splice
        uint4 word = shifted(loaded[i].low, loaded[i].high, loaded[i].skip);
        for (Index run = source[i].run, filled = run; !ALIGNED && filled < 16; filled += run) {
            advance(args, at[i], run);  // the word straddles a boundary: take the rest from the next run
            const Source next = source_of(args, at[i]);
            const Loaded more = EAGER && filled == source[i].run ? second[i] : load_run(next, filled);
            word = spliced(word, shifted(more.low, more.high, more.skip), filled);
            run = next.run;
        }
        store_word(args.table.out + (args.head + (first + i * THREADS) * 16), word);
        // end: splice
        if (STICKY && blockIdx.x >= args.release_from) release(source[i].address - loaded[i].skip);
    }
    if (ALIGNED || blockIdx.x != 0) return;
#pragma unroll 1
    for (u32 edge = threadIdx.x; edge < args.head + args.tail; edge += THREADS) {
        const Index position = edge + (edge < args.head ? 0 : words * 16);
        store_unit(args.table.out + position, load_byte(source_of(args, locate(args, position)).address));
    }
}
