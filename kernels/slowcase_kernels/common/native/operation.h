// calls.py's Operation, with backward passes of its own: a Python one would cost more than the call.

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Operation {
    Plans plans;
    std::string gradient;
    std::vector<Numbers> reads;

    Operation(py::object planner, std::string gradient, std::vector<Numbers> reads)
        : plans(std::move(planner)), gradient(std::move(gradient)), reads(std::move(reads)) {}

    // Undefined for a call that is not to be ours.
    at::Tensor run(const Operands& operands, int64_t option, const at::Tensor* out, bool insist);
};

struct Request {
    Operation& operation;
    const Plan& plan;
    const Operands& operands;
    int64_t option;
};

// Of (a, b) or (a, b, bias). With option 1, b is a linear layer's weight.
struct Product : torch::autograd::Function<Product> {
    static at::Tensor forward(AutogradContext* context, at::TensorList tensors, const Request* request) {
        // Each operand is needed only for the other's gradient.
        const at::Tensor &a = tensors[0], &b = tensors[1];
        context->save_for_backward({b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
        // The operation lives as long as its Python module.
        context->saved_data["call"] = Numbers{int64_t(&request->operation), request->option, int64_t(tensors.size())};
        return request->plan.run(request->operands, nullptr);
    }

    static variable_list backward(AutogradContext* context, variable_list grads) {
        const Numbers call = context->saved_data["call"].toIntVector();
        const auto product = [&](const at::Tensor& left, const at::Tensor& right) {
            const at::Tensor result = ((Operation*)call[0])->run({{&left}, {&right}}, 0, nullptr, false);
            return result.defined() ? result : left.matmul(right);
        };
        const variable_list saved = context->get_saved_variables();
        const at::Tensor &a = saved[0], &b = saved[1], rows = grads[0].flatten(0, -2);
        const bool is_linear = call[1], has_bias = call[2] == 3;
        variable_list found(call[2] + 1);
        if (b.defined() && context->needs_input_grad(0)) found[0] = product(grads[0], is_linear ? b : b.t());
        if (a.defined() && context->needs_input_grad(1))
            found[1] = is_linear ? product(rows.t(), a.flatten(0, -2)) : product(a.flatten(0, -2).t(), rows);
        if (has_bias && context->needs_input_grad(2)) found[2] = rows.sum(0);
        return found;
    }
};

// Its gradients are expressions too, which Python knows. The operation may be gone by then, so its name is kept.
struct Transform : torch::autograd::Function<Transform> {
    static at::Tensor forward(AutogradContext* context, at::TensorList, const Request* request) {
        const Operands& operands = request->operands;
        variable_list saved(operands.size());
        c10::impl::GenericList numbers(c10::AnyType::get());  // with None for a tensor
        for (size_t slot = 0; slot < operands.size(); slot++) {
            const auto& [tensor, number] = operands[slot];
            numbers.push_back(tensor ? c10::IValue() : c10::IValue(number));
            if (tensor && tensor->requires_grad())
                for (const int64_t read : request->operation.reads[slot])
                    if (operands[read].tensor) saved[read] = *operands[read].tensor;
        }
        context->save_for_backward(std::move(saved));
        context->saved_data["call"] = request->operation.gradient, context->saved_data["numbers"] = std::move(numbers);
        return request->plan.run(operands, nullptr);
    }

    static variable_list backward(AutogradContext* context, variable_list grads) {
        const variable_list saved = context->get_saved_variables();
        const c10::ArrayRef<c10::IValue> numbers = context->saved_data["numbers"].toListRef();
        const py::gil_scoped_acquire gil;
        py::list values;
        Numbers slots, inputs;
        int64_t input = 0;
        for (size_t slot = 0; slot < numbers.size(); slot++) {
            const bool is_tensor = numbers[slot].isNone();
            values.append(is_tensor ? py::cast(saved[slot]) : py::cast(numbers[slot].toScalar()));
            if (is_tensor && context->needs_input_grad(input++)) slots.push_back(slot), inputs.push_back(input - 1);
        }
        static py::handle gradients;  // guarded by the GIL, and kept for good
        if (!gradients) gradients = py::object(py::module_::import("slowcase_kernels.elementwise.function").attr("gradients")).release();
        const auto wanted = gradients(context->saved_data["call"].toStringRef(), values, grads[0], slots).cast<variable_list>();
        variable_list found(input + 1);
        for (size_t i = 0; i < inputs.size(); i++) found[inputs[i]] = wanted[i];
        return found;
    }
};

// torch 2.11 holds nodes by shared pointers, and 2.13 by intrusive ones.
template <class T> auto make_node() {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) return c10::make_intrusive<T>();
    else return std::shared_ptr<T>(new T(), [](T* node) { deleteNode(node); });
}

// With torch's own node, since a Function takes longer than all the rest of a cat.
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
    return result;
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

    // A checkpoint's second pass must save the same tensors as its first, so no tracked product is put off.
    const Plans::Found plan = plans.get(operands, option, out, insist || (is_tracked && gradient == "product"));
    if (!plan || (out && !insist && !is_apart(*out, operands, plan->in_place))) return {};
    if (out && !out->is_inference()) torch::autograd::impl::bump_version(*out);
    if (!is_tracked) return plan->run(operands, out);
    if (gradient == "cat") return tracked_cat(*plan, operands, option);
    c10::SmallVector<at::Tensor, 3> tensors;
    for (const Operand& operand : operands)
        if (operand.tensor) tensors.push_back(*operand.tensor);
    const Request request{*this, *plan, operands, option};
    if (gradient == "product") return Product::apply(at::TensorList(tensors), &request);
    return Transform::apply(at::TensorList(tensors), &request);
}
