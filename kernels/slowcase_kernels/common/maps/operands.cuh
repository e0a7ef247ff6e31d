// What every elementwise kernel declares of its operands, from the prelude's lists and ITEMS.

#define POINTER(x, T, ...) const T* x;
#define SCALAR(s, T) alignas(8) T s;
#define READ_SCALAR(s, T) const T s = args.s;

template <class T>
struct alignas(sizeof(T) * ITEMS) Pack {
    T item[ITEMS];
};
