// calls.py's Operation, with backward passes of its own: a Python one would cost more than the call.

using torch::autograd::Node;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

struct Operation {
    Plans plans;
    std::string gradient;

    Operation(py::object planner, std::string gradient) : plans(std::move(planner)), gradient(std::move(gradient)) {}

    // Undefined for a call that is not to be ours.
    at::Tensor run(const Operands& operands, int64_t option, const at::Tensor* out, bool insist);
};

// Nodes of their own, since torch::autograd::Function takes longer than all the rest of a call.
struct CatBackward : Node {
    Numbers sizes;
    int64_t dim;

    CatBackward(const Operands& operands, int64_t dim) : dim(dim) {
        for (const Operand& operand : operands) sizes.push_back(operand.tensor->size(dim));
    }
    variable_list apply(variable_list&& grads) override {
        return grads[0].defined() ? grads[0].split_with_sizes(sizes, dim) : variable_list(sizes.size());
    }
};

// Of (a, b) or (a, b, bias). The operation lives as long as its Python module.
struct ProductBackward : Node {
    Operation& operation;
    bool is_linear;  // b is a linear layer's weight
    SavedVariable saved_a, saved_b;

    ProductBackward(Operation& operation, const Operands& operands, bool is_linear) : operation(operation), is_linear(is_linear) {
        // Each operand is needed only for the other's gradient.
        const at::Tensor &a = *operands[0].tensor, &b = *operands[1].tensor;
        if (b.requires_grad()) saved_a = SavedVariable(a, false);
        if (a.requires_grad()) saved_b = SavedVariable(b, false);
    }
    void release_variables() override {
        const std::lock_guard lock(mutex_);
        saved_a.reset_data(), saved_b.reset_data();
    }
    at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
        const at::Tensor result = operation.run({{&left}, {&right}}, 0, nullptr, false);
        return result.defined() ? result : left.matmul(right);
    }
    variable_list apply(variable_list&& grads) override {
        const std::lock_guard lock(mutex_);
        variable_list found(num_outputs());
        if (!grads[0].defined()) return found;
        const at::Tensor a = saved_a.unpack(), b = saved_b.unpack(), rows = grads[0].flatten(0, -2);
        if (task_should_compute_output(0)) found[0] = product(grads[0], is_linear ? b : b.t());
        if (task_should_compute_output(1))
            found[1] = is_linear ? product(rows.t(), a.flatten(0, -2)) : product(a.flatten(0, -2).t(), rows);
        if (found.size() == 3 && task_should_compute_output(2)) found[2] = rows.sum(0);
        return found;
    }
};

// torch 2.11 holds nodes by shared pointers, and 2.13 by intrusive ones.
using NodePointer = decltype(torch::autograd::Edge::function);
template <class T, class... Arguments> NodePointer make_node(Arguments&&... arguments) {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) return c10::make_intrusive<T>(arguments...);
    else return std::shared_ptr<T>(new T(arguments...), [](T* node) { deleteNode(node); });
}

// A tracer, a transform or a dispatch mode expects to see torch's own operators.
bool is_intercepted() { return !c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_); }

at::Tensor Operation::run(const Operands& operands, int64_t option, const at::Tensor* out, bool insist) {
    bool is_tracked = false, is_dual = false;
    const auto look_at = [&](const at::Tensor* tensor) {
        if (tensor) is_tracked |= tensor->requires_grad(), is_dual |= tensor->_fw_grad(0).defined();
    };
    if (is_intercepted()) return {};
    for (const Operand& operand : operands) look_at(operand.tensor);
    look_at(out);
    is_tracked &= at::GradMode::is_enabled();
    if (is_dual || (is_tracked && (out || gradient.empty()))) return {};

    const Plans::Found plan = plans.get(operands, option, out, insist);
    if (!plan || (out && !insist && !is_apart(*out, operands, plan->in_place))) return {};
    if (out && !out->is_inference()) torch::autograd::impl::bump_version(*out);
    if (!is_tracked) return plan->run(operands, out);

    // For old programs' sake, torch lets a tensor of shape (0,) join anything.
    const auto is_of_another_rank = [&](const Operand& operand) { return operand.tensor->dim() != plan->shape.size(); };
    const bool is_cat = gradient == "cat";
    if (is_cat && std::ranges::any_of(operands, is_of_another_rank)) return {};
    const NodePointer node = is_cat ? make_node<CatBackward>(operands, option) : make_node<ProductBackward>(*this, operands, option);
    torch::autograd::edge_list edges;
    for (const Operand& operand : operands) edges.push_back(torch::autograd::impl::gradient_edge(*operand.tensor));
    node->set_next_edges(std::move(edges));
    const at::Tensor result = plan->run(operands, nullptr);
    torch::autograd::set_history(result, node);
    return result;
}
