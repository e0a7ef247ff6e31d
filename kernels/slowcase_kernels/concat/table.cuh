// The table of inputs that both kernels read: their addresses, then what the plan worked out.
// It travels in the launch's parameters, which a CUDA graph captures. One too long for that is SPILLED
// to memory, and the parameters hold its address. With many narrow inputs, a warp's reads are SCATTERED over it.

#include "common/memory.cuh"
#include "common/divisor.cuh"

struct Table {
    u8* out;
    u64 words[CAPACITY / 8];

    template <class T>
    DEVICE const T* at(u32 byte) const {
        const u8* table = SPILLED ? (const u8*)words[0] : SCATTERED ? through_l1(words) : (const u8*)words;
        return (const T*)(table + byte);
    }
    DEVICE const u8* input(u32 index) const { return at<const u8*>(0)[index]; }
};

// Returns the index of the last of entries[low..high] that starts at or before `column`.
template <class T, class Column>
DEVICE u32 search(const T* entries, u32 low, u32 high, Column column) {
    while (low < high) {
        const u32 middle = (low + high + 1) / 2;
        if ((Column)entries[middle].start <= column)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}
