// Every way in which the kernels reach global memory. The tests swap this file to run them on a CPU.

DEVICE uint4 load_word(const void* address) {
    return *(const uint4*)address;
}
DEVICE u8 load_byte(const u8* address) {
    return *address;
}
template <class T>
DEVICE T load_unit(const u8* address) {
    return *(const T*)address;
}

// In PTX, because the compiler may split a 16-byte assignment into narrower stores.
DEVICE void store_word(void* address, uint4 word) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word.x), "r"(word.y),
                 "r"(word.z), "r"(word.w)
                 : "memory");
}

// A load whose line is the last that L2 will evict. On Hopper, a long stream of these mixed with stores
// runs 1 to 2% faster. The mark outlives the kernel and would take cache from the next one, so the
// stream's last stretch, whose lines push out the earlier ones, must `release` them.
DEVICE uint4 load_sticky(const void* address) {
    uint4 word;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
    asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(address), "l"(policy));
    return word;
}

// Gives a sticky line its normal priority back. Call it once the load has arrived. It acts in the thread whose
// word starts the line.
DEVICE void release(const void* address) {
    if ((u64)address % 128 == 0)
        asm volatile("applypriority.global.L2::evict_normal [%0], 128;" ::"l"(address) : "memory");
}

template <class T>
DEVICE void store_unit(u8* address, T value) {
    if constexpr (sizeof(T) == 16)
        store_word(address, value);
    else
        *(T*)address = value;
}

DEVICE u8* dynamic_shared() {
    extern __shared__ __align__(128) u8 memory[];
    return memory;
}

// Copies one aligned word into shared memory, without waiting. Only `bytes` of it are read; the rest are zeros.
// L2 fetches its whole line, for the neighbouring tile.
DEVICE void copy_async(u8* shared, const u8* global, u32 bytes) {
    const u32 slot = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(slot), "l"(global), "r"(bytes)
                 : "memory");
}

DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// Returns a kernel parameter's address, disguised so that it is read like global memory. The constant cache,
// which the compiler would use, serves a warp one address at a time.
DEVICE const u8* through_l1(const void* parameter) {
    return (const u8*)((u64)parameter ^ (gridDim.y - 1));  // grids are one-dimensional
}
