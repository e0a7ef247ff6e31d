// What strided.cu and turned.cu share. The prelude sets Out, EXPRESSION, the lists INPUTS and SCALARS, and:
//   RANK      axes, innermost in the output first
//   ITEMS     elements in a pack, which lies along the innermost axis
//   Index     an unsigned type that holds every offset
//   OUT_MODE  how a pack of the output is reached. Each input has its own Mode.

#include "common/memory.cuh"
#include "common/numbers.cuh"
#include "common/divisor.cuh"
#include "common/maps/functions.cuh"
#include "common/maps/operands.cuh"

enum Mode {
    PACKED,    // in one aligned access
    REPEATED,  // its stride is 0, so one element serves
    GATHERED,  // element by element
};

#define STRIDES(x, ...) u64 x##_strides[RANK];

struct Arguments {
    u64 width;   // of the innermost axis
    u64 extent;  // in strided.cu, all the elements that it counts through; in turned.cu, the next axis's size
    Divisor sizes[RANK];  // by which an index is taken apart
    u64 out_strides[RANK];
    INPUTS(STRIDES)
    Out* out;
    INPUTS(POINTER) SCALARS(SCALAR)
};

// An element's index along each axis.
struct Place {
    Index at[RANK];

    DEVICE Place(const Arguments& args, Index index) {
#pragma unroll
        for (int axis = 0; axis < RANK - 1; axis++) index = args.sizes[axis].divide(index, at[axis]);
        at[RANK - 1] = index;
    }
    DEVICE Index offset(const u64* strides) const {
        Index sum = 0;
#pragma unroll
        for (int axis = 0; axis < RANK; axis++) sum += at[axis] * (Index)strides[axis];
        return sum;
    }
};

template <int BYTES>
struct Unit;
template <>
struct Unit<1> {
    using Type = u8;
};
template <>
struct Unit<2> {
    using Type = u16;
};
template <>
struct Unit<4> {
    using Type = u32;
};
template <>
struct Unit<8> {
    using Type = uint2;
};
template <>
struct Unit<16> {
    using Type = uint4;
};

template <class T>
DEVICE T read(const void* address) {
    T value;
    const auto unit = load_unit<typename Unit<sizeof(T)>::Type>((const u8*)address);
    memcpy(&value, &unit, sizeof value);
    return value;
}

template <class T>
DEVICE void write(void* address, T value) {
    typename Unit<sizeof(T)>::Type unit;
    memcpy(&unit, &value, sizeof value);
    store_unit((u8*)address, unit);
}

// A pack as it was loaded. Taking it apart at once would wait for the load, before the next is issued.
template <Mode MODE, class T>
struct Loaded {
    typename Unit<sizeof(Pack<T>)>::Type whole;
    T items[MODE == GATHERED ? ITEMS : 1];

    // Loads a pack, of which only the first `inside` elements exist. If it is PACKED, all of them do.
    DEVICE void load(const T* first, Index stride, Index inside = ITEMS) {
        if (MODE == PACKED) whole = load_unit<decltype(whole)>((const u8*)first);
#pragma unroll
        for (int i = 0; MODE != PACKED && i < sizeof items / sizeof(T); i++)
            if (i < inside) items[i] = read<T>(first + i * stride);
    }

    DEVICE T operator[](int i) const {
        if (MODE != PACKED) return items[MODE == GATHERED ? i : 0];
        Pack<T> pack;
        memcpy(&pack, &whole, sizeof pack);
        return pack.item[i];
    }

    DEVICE void copy_to(T* to) const {
        if (MODE == PACKED) *(typename Unit<sizeof(Pack<T>)>::Type*)to = whole;
#pragma unroll
        for (int i = 0; MODE != PACKED && i < ITEMS; i++) to[i] = (*this)[i];
    }
};

DEVICE void store(Out* first, Index stride, const Pack<Out>& pack, Index inside = ITEMS) {
    if (OUT_MODE == PACKED) return write(first, pack);
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        if (i < inside) write(first + i * stride, pack.item[i]);
}
