// Division by multiplying with floor(2^64 / value), which comes out at most one too low.
struct Divisor {
    u64 value, inverse;

    template <class T>
    DEVICE T divide(T number, T& remainder) const {
        const T quotient = sizeof(T) == 4 ? __umulhi(number, inverse >> 32) : __umul64hi(number, inverse);
        remainder = number - quotient * (T)value;
        if (remainder < (T)value) return quotient;
        remainder -= value;
        return quotient + 1;
    }
};
