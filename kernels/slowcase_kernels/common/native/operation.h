// calls.py's Operation, with backward passes of its own: a Python one would cost more than the call.

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Operation {
    Plans plans;
    enum { UNTRACKED, CAT, MATMUL, TRANSFORM } kind;
    c10::IValue name_and_slots;  // made once, for the backward passes
    std::vector<Numbers> reads;

    Operation(py::object planner, std::string gradient, std::vector<Numbers> reads)
        : plans(planner),
          kind(gradient.empty()       ? UNTRACKED
               : gradient == "cat"    ? CAT
               : gradient == "matmul" ? MATMUL
                                      : TRANSFORM),
          name_and_slots(std::tuple(gradient, int64_t(reads.size()))),
          reads(reads) {}

    // Returns an undefined tensor for a call that is not to be ours.
    at::Tensor run(const Operands& operands, int64_t option, const at::Tensor* out, bool insist);
};

// An autograd node that fills in its context only when the backward pass comes, since that takes a tenth of a small call.
template <class T>
struct Backward : torch::autograd::CppNode<T> {
    using Base = torch::autograd::CppNode<T>;
    c10::IValue call, numbers;
    mutable std::once_flag filled;

    void fill() const {
        std::call_once(filled, [self = const_cast<Backward*>(this)] {
            self->ctx_.saved_data = {{"call", self->call}, {"numbers", self->numbers}};
            self->ctx_.set_materialize_grads(false);
            self->is_variable_input_.assign(self->num_outputs(), true);
        });
    }
    std::string name() const override { return T::NAME; }
    variable_list apply(variable_list&& grads) override { return fill(), Base::apply(std::move(grads)); }
    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
        fill(), Base::compiled_args(args);
    }
};

// The backward pass of a matmul of (a, b) or (a, b, bias). With option 1, b is a linear layer's weight.
struct Matmul : torch::autograd::Function<Matmul> {
    static constexpr auto NAME = "MatmulBackward";

    static void save(Backward<Matmul>& node, const Operation& operation, const Operands& operands,
                     int64_t option) {
        // Each operand is needed only for the other's gradient.
        const at::Tensor &a = *operands[0].tensor, &b = *operands[1].tensor;
        node.ctx_.save_for_backward(
            {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
        node.call = std::tuple(int64_t(&operation), option, int64_t(operands.size()));
    }

    static variable_list backward(AutogradContext* context, variable_list grads) {
        const auto [operation, is_linear, count] =
            context->saved_data["call"].to<std::tuple<int64_t, int64_t, int64_t>>();
        variable_list input_grads(count);
        if (!grads[0].defined()) return input_grads;
        const auto multiply = [operation = (Operation*)operation](const at::Tensor& left,
                                                                  const at::Tensor& right) {
            const at::Tensor result = operation->run({{&left}, {&right}}, 0, nullptr, false);
            return result.defined() ? result : left.matmul(right);
        };
        const variable_list saved = context->get_saved_variables();
        const at::Tensor &a = saved[0], &b = saved[1], rows = grads[0].reshape({-1, grads[0].size(-1)});
        if (b.defined() && context->needs_input_grad(0))
            input_grads[0] = multiply(grads[0], is_linear ? b : b.t());
        if (a.defined() && context->needs_input_grad(1))
            input_grads[1] =
                is_linear ? multiply(rows.t(), a.flatten(0, -2)) : multiply(a.flatten(0, -2).t(), rows);
        if (count == 3 && context->needs_input_grad(2)) input_grads[2] = rows.sum(0);
        return input_grads;
    }
};

// The Python function that computes an expression's gradients. The GIL guards it. It is kept for good, since a backward
// pass may come after its operation has gone.
py::handle expression_gradients;

// The backward pass of an expression. Its gradients are expressions too, which Python knows.
// The operation may be gone by then, so its name is kept.
struct Transform : torch::autograd::Function<Transform> {
    static constexpr auto NAME = "TransformBackward";

    static void save(Backward<Transform>& node, const Operation& operation, const Operands& operands,
                     int64_t) {
        variable_list saved;               // by slot, or empty
        std::vector<c10::IValue> numbers;  // likewise, with None for a tensor
        for (size_t slot = 0; slot < operands.size(); slot++) {
            const auto& [tensor, number] = operands[slot];
            if (!tensor) numbers.resize(operands.size()), numbers[slot] = number;
            if (tensor && tensor->requires_grad())
                for (const int64_t read : operation.reads[slot])
                    if (operands[read].tensor)
                        saved.resize(operands.size()), saved[read] = *operands[read].tensor;
        }
        node.ctx_.save_for_backward(std::move(saved));
        node.call = operation.name_and_slots;
        if (!numbers.empty()) node.numbers = c10::ivalue::Tuple::create(std::move(numbers));
    }

    static variable_list backward(AutogradContext* context, variable_list grads) {
        const auto [name, count] = context->saved_data["call"].to<std::tuple<std::string, int64_t>>();
        variable_list saved = context->get_saved_variables();
        std::vector<c10::IValue> numbers;
        if (const c10::IValue& given = context->saved_data["numbers"]; !given.isNone())
            numbers = given.toTupleRef().elements().vec();
        saved.resize(count), numbers.resize(count);
        const py::gil_scoped_acquire gil;
        py::list values;
        Numbers slots, inputs;
        int64_t input = 0;
        for (size_t slot = 0; slot < saved.size(); slot++) {
            const bool is_tensor = numbers[slot].isNone();
            values.append(is_tensor ? py::cast(saved[slot]) : py::cast(numbers[slot].toScalar()));
            if (is_tensor && context->needs_input_grad(input++))
                slots.push_back(slot), inputs.push_back(input - 1);
        }
        variable_list input_grads(input);
        if (!grads[0].defined()) return input_grads;
        const auto wanted = expression_gradients(name, values, grads[0], slots).cast<variable_list>();
        for (size_t i = 0; i < inputs.size(); i++) input_grads[inputs[i]] = wanted[i];
        return input_grads;
    }
};

// torch 2.11 holds nodes by shared pointers, and 2.13 by intrusive ones.
template <class T>
auto make_node() {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>)
        return c10::make_intrusive<T>();
    else
        return std::shared_ptr<T>(new T(), [](T* node) { deleteNode(node); });
}

// From torch 2.14 on, a new node is shown to the program's node_creation_hook.
template <class T>
void announce(const T& node) {
    if constexpr (requires { fire_node_creation_hooks(node); }) fire_node_creation_hooks(node);
}

// Runs a plan and gives its result a backward pass. This is what Function::apply does, less the parts that ours do not
// need, which take longer than the launch.
template <class T>
at::Tensor tracked(const Operation& operation, const Plan& plan, const Operands& operands, int64_t option) {
    const auto node = make_node<Backward<T>>();
    torch::autograd::edge_list edges;
    edges.reserve(operands.size());
    for (const Operand& operand : operands)
        if (operand.tensor) edges.push_back(torch::autograd::impl::gradient_edge(*operand.tensor));
    node->set_next_edges(std::move(edges));
    node->set_ctx_grad_fn(node);
    T::save(*node, operation, operands, option);
    node->save_variables_to_ctx();
    const at::Tensor result = plan.run(operands, nullptr);
    torch::autograd::set_history(result, node);
    announce(node);
    return result;
}

// Runs a plan of cat, and gives its result torch's own backward pass.
at::Tensor tracked_cat(const Plan& plan, const Operands& operands, int64_t dim) {
    const auto node = make_node<torch::autograd::generated::CatBackward0>();
    torch::autograd::edge_list edges;
    for (const Operand& operand : operands) {
        edges.push_back(torch::autograd::impl::gradient_edge(*operand.tensor));
        node->tensors_args_scalartypes.push_back(operand.tensor->scalar_type());
        node->tensors_args_sizes_symint.push_back(operand.tensor->sym_sizes().vec());
    }
    node->dim = dim, node->tensors_size_ = operands.size();
    node->set_next_edges(std::move(edges));
    const at::Tensor result = plan.run(operands, nullptr);
    torch::autograd::set_history(result, node);
    announce(node);
    return result;
}

// Says whether a tracer, a transform or a dispatch mode expects to see torch's own operators.
bool is_intercepted() {
    return !c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

at::Tensor Operation::run(const Operands& operands, int64_t option, const at::Tensor* out, bool insist) {
    bool is_tracked = false, is_dual = false;
    const auto look_at = [&](const at::Tensor* tensor) {
        const torch::autograd::AutogradMeta* meta =
            tensor ? torch::autograd::impl::get_autograd_meta(*tensor) : nullptr;
        if (meta) is_tracked |= meta->requires_grad();
        if (meta && (meta->fw_grad_ || meta->is_view_))
            is_dual |= tensor->_fw_grad(0).defined();  // which takes a lock
    };
    if (is_intercepted()) return {};
    for (const Operand& operand : operands) look_at(operand.tensor);
    look_at(out);
    is_tracked &= at::GradMode::is_enabled();
    if (is_dual || (is_tracked && (out || kind == UNTRACKED))) return {};

    const Plans::MaybePlan plan = plans.get(operands, option, out, insist);
    if (!plan || (out && !insist && !is_apart(*out, operands, plan->in_place))) return {};
    if (out && !out->is_inference()) torch::autograd::impl::bump_version(*out);
    if (kind == MATMUL) {
        try {
            return is_tracked ? tracked<Matmul>(*this, *plan, operands, option) : plan->run(operands, out);
        } catch (const c10::OutOfMemoryError&) {
            return {};  // torch's needs no scratch
        }
    }
    if (!is_tracked) return plan->run(operands, out);
    if (kind == CAT) return tracked_cat(*plan, operands, option);
    return tracked<Transform>(*this, *plan, operands, option);
}
