// Names that every kernel uses, in CUDA and in HIP.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__
#define QUOTE(text) #text
#define TEXT(macro) QUOTE(macro)
