// What `patch()` puts in place of torch's kernels. They sit below autograd and autocast, and call the originals directly.

namespace original = at::BACKEND;
using at::Scalar;
using at::Tensor;

// The build defines PATCHED_OPERATORS from the table in common/operators.py.
#define ENUMERATOR(name, is_matmul) name,
#define MATMUL_FLAG(name, is_matmul) is_matmul,
enum Operator { PATCHED_OPERATORS(ENUMERATOR) OPERATORS };
constexpr bool IS_MATMUL[] = {PATCHED_OPERATORS(MATMUL_FLAG)};

constexpr int64_t LEAST_ROWS = 16;  // of a matmul's first operand

struct Patch {
    Plans plans;
    std::atomic<bool> is_on, takes_matmuls;
    std::atomic<int64_t> least_bytes, taken[OPERATORS];
}* patch;

// Says whether a patch is on and wants this operator at this size.
bool is_worth_a_look(Operator op, int64_t bytes) {
    if (!patch->is_on || bytes < patch->least_bytes) return false;
    // Our matmuls round otherwise than torch's.
    return !IS_MATMUL[op] || (patch->takes_matmuls && !at::globalContext().deterministicAlgorithms());
}

// Runs the plan if there is one and it can run, and otherwise calls torch's kernel.
// A plan allocates all that it needs before it launches anything, so torch can still take a call that has no room.
template <class Original>
Tensor run_or_leave(Operator op, const Plans::MaybePlan& plan, const Operands& operands, const Tensor* out,
                    Original by_torch) {
    if (!plan || (out && !is_apart(*out, operands, plan->in_place))) return by_torch();
    try {
        const Tensor result = plan->run(operands, out);
        patch->taken[op]++;
        return result;
    } catch (const c10::OutOfMemoryError&) {
        return by_torch();
    }
}

// Runs a call of an operator whose bits are torch's. torch makes the first call of each kind, so that its errors, types
// and strides are the ones that are seen.
template <class Original>
Tensor offer(Operator op, int64_t dim, const Operands& operands, const Tensor* out, Original by_torch) {
    thread_local std::string key;
    const int64_t option = dim * OPERATORS + op;
    if (!describe(key, operands, option, out)) return by_torch();
    if (const std::optional<Plans::MaybePlan> kept = patch->plans.find(key))
        return run_or_leave(op, *kept, operands, out, by_torch);
    const std::string before = key;
    const Tensor result = by_torch();
    // The key changes if `out` was resized.
    if (describe(key, operands, option, out) && key == before)
        patch->plans.ask(before, operands, option, &result, false);
    return result;
}

int64_t bytes_of(const Tensor& tensor) {
    return tensor.numel() * tensor.itemsize();
}

template <class Original>
Tensor join(const at::ITensorListRef& tensors, int64_t dim, const Tensor* out, Original by_torch) {
    int64_t bytes = 0;
    if (patch->is_on)
        for (const Tensor& tensor : tensors) bytes += bytes_of(tensor);
    if (!is_worth_a_look(CAT, bytes)) return by_torch();
    Operands operands;
    for (const Tensor& tensor : tensors) operands.push_back({&tensor});
    return offer(CAT, dim, operands, out, by_torch);
}

template <class Original>
Tensor unary(Operator op, const Tensor& a, const Tensor* out, Original by_torch) {
    return is_worth_a_look(op, bytes_of(out ? *out : a)) ? offer(op, 0, {{&a}}, out, by_torch) : by_torch();
}

bool is_one(const Scalar& factor) {
    return factor.isIntegral(false) && factor.equal(1);
}

template <class Original>
Tensor binary(Operator op, const Tensor& a, const Tensor& b, const Scalar& alpha, const Tensor* out,
              Original by_torch) {
    if (!is_worth_a_look(op, std::max(bytes_of(a), bytes_of(b))) || !is_one(alpha)) return by_torch();
    const bool is_number = b.unsafeGetTensorImpl()->is_wrapped_number();
    if (is_number && b.scalar_type() == at::kDouble)
        return offer(op, 0, {{&a}, {nullptr, *b.const_data_ptr<double>()}}, out, by_torch);
    // Larger ones would be rounded twice on their way to a float.
    if (is_number && b.scalar_type() == at::kLong &&
        *b.const_data_ptr<int64_t>() == int32_t(*b.const_data_ptr<int64_t>()))
        return offer(op, 0, {{&a}, {nullptr, *b.const_data_ptr<int64_t>()}}, out, by_torch);
    return is_number ? by_torch() : offer(op, 0, {{&a}, {&b}}, out, by_torch);
}

template <class Original>
Tensor multiply(const Tensor& a, const Tensor& b, const Tensor* bias, bool is_plain, const Tensor* out,
                Original by_torch) {
    // Decoding makes hundreds of matmuls a step with a few rows, and looking each up would cost it 1%.
    if (!is_plain || a.dim() != 2 || a.size(0) < LEAST_ROWS ||
        !is_worth_a_look(MM, bytes_of(a) + bytes_of(b)))
        return by_torch();
    // A matmul is planned at its first call, so that the same operands give the same bits in every call.
    const Operator op = bias ? ADDMM : MM;
    const Operands operands = bias ? Operands{{&a}, {&b}, {bias}} : Operands{{&a}, {&b}};
    return run_or_leave(op, patch->plans.get(operands, op, out, true), operands, out, by_torch);
}

#define TORCHS(call) [&]() -> Tensor { return call; }
#define WITH_ALPHA(name, OP)                                                                              \
    library.impl(#name ".Tensor", [](const Tensor& a, const Tensor& b, const Scalar& alpha) {             \
        return binary(OP, a, b, alpha, nullptr, TORCHS(original::name(a, b, alpha)));                     \
    });                                                                                                   \
    library.impl(#name "_.Tensor", [](Tensor& a, const Tensor& b, const Scalar& alpha) -> Tensor& {       \
        return binary(OP, a, b, alpha, &a, TORCHS(original::name##_(a, b, alpha))), a;                    \
    });                                                                                                   \
    library.impl(                                                                                         \
        #name ".out", [](const Tensor& a, const Tensor& b, const Scalar& alpha, Tensor& out) -> Tensor& { \
            return binary(OP, a, b, alpha, &out, TORCHS(original::name##_outf(a, b, alpha, out))), out;   \
        });
#define WITHOUT_ALPHA(name, OP)                                                               \
    library.impl(#name ".Tensor", [](const Tensor& a, const Tensor& b) {                      \
        return binary(OP, a, b, 1, nullptr, TORCHS(original::name(a, b)));                    \
    });                                                                                       \
    library.impl(#name "_.Tensor", [](Tensor& a, const Tensor& b) -> Tensor& {                \
        return binary(OP, a, b, 1, &a, TORCHS(original::name##_(a, b))), a;                   \
    });                                                                                       \
    library.impl(#name ".out", [](const Tensor& a, const Tensor& b, Tensor& out) -> Tensor& { \
        return binary(OP, a, b, 1, &out, TORCHS(original::name##_outf(a, b, out))), out;      \
    });

// Registers the overrides, once and for good: torch's tables may not change while another thread is calling through them.
void install(py::object planner) {
    struct Silence : c10::WarningHandler {
        void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard about_overriding(&silence);
    patch = new Patch{Plans(std::move(planner))};
    auto& library = *new torch::Library(torch::Library::IMPL, "aten", KEY, __FILE__, __LINE__);
    WITH_ALPHA(add, ADD)
    WITH_ALPHA(sub, SUB)
    WITHOUT_ALPHA(mul, MUL)
    WITHOUT_ALPHA(div, DIV)
    library.impl("neg", [](const Tensor& a) { return unary(NEG, a, nullptr, TORCHS(original::neg(a))); });
    library.impl("copy_", [](Tensor& to, const Tensor& from, bool non_blocking) -> Tensor& {
        return unary(COPY, from, &to, TORCHS(at::compositeexplicitautograd::copy_(to, from, non_blocking))),
               to;
    });
    library.impl("cat", [](const at::ITensorListRef& tensors, int64_t dim) {
        return join(tensors, dim, nullptr, TORCHS(original::cat(tensors, dim)));
    });
    library.impl("cat.out", [](const at::ITensorListRef& tensors, int64_t dim, Tensor& out) -> Tensor& {
        return join(tensors, dim, &out, TORCHS(original::cat_outf(tensors, dim, out))), out;
    });
    library.impl("mm", [](const Tensor& a, const Tensor& b) {
        return multiply(a, b, nullptr, true, nullptr, TORCHS(original::mm(a, b)));
    });
    library.impl("mm.out", [](const Tensor& a, const Tensor& b, Tensor& out) -> Tensor& {
        return multiply(a, b, nullptr, true, &out, TORCHS(original::mm_outf(a, b, out))), out;
    });
    library.impl("addmm", [](const Tensor& bias, const Tensor& a, const Tensor& b, const Scalar& beta,
                             const Scalar& alpha) {
        return multiply(a, b, &bias, is_one(beta) && is_one(alpha), nullptr,
                        TORCHS(original::addmm(bias, a, b, beta, alpha)));
    });
    library.impl("addmm.out",
                 [](const Tensor& bias, const Tensor& a, const Tensor& b, const Scalar& beta,
                    const Scalar& alpha, Tensor& out) -> Tensor& {
                     return multiply(a, b, &bias, is_one(beta) && is_one(alpha), &out,
                                     TORCHS(original::addmm_outf(bias, a, b, beta, alpha, out))),
                            out;
                 });
}
