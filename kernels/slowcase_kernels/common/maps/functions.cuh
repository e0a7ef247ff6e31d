// The functions of an expression that CUDA lacks, on float or double.

template <class T>
DEVICE T sigmoid(T x) {
    return 1 / (1 + exp(-x));
}
template <class T>
DEVICE T silu(T x) {
    return x / (1 + exp(-x));
}
template <class T>
DEVICE T gelu(T x) {
    return x * T(0.5) * (1 + erf(x * T(0.70710678118654752)));
}
// A NaN on either side comes through.
template <class T>
DEVICE T larger(T a, T b) {
    return a < b || b != b ? b : a;
}
template <class T>
DEVICE T smaller(T a, T b) {
    return a > b || b != b ? b : a;
}
template <class T>
DEVICE T relu(T x) {
    return larger(x, T(0));
}
template <class T>
DEVICE T square(T x) {
    return x * x;
}
template <class T>
DEVICE T cube(T x) {
    return x * x * x;
}

// These return an operand's gradient, from the result's gradient g, and the operand x or the result y.
template <class T>
DEVICE T tanh_backward(T g, T y) {
    return g * (1 - y * y);
}
template <class T>
DEVICE T sigmoid_backward(T g, T y) {
    return g * (1 - y) * y;
}
template <class T>
DEVICE T relu_backward(T g, T x) {
    return x <= 0 ? 0 : g;
}
template <class T>
DEVICE T silu_backward(T g, T x) {
    return g * sigmoid(x) * (1 + x * (1 - sigmoid(x)));
}
template <class T>
DEVICE T gelu_backward(T g, T x) {
    return g * (T(0.5) * (1 + erf(x * T(0.70710678118654752))) +
                x * exp(T(-0.5) * x * x) * T(0.39894228040143268));
}
