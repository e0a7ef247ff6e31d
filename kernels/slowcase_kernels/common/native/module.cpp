// The launcher as a Python module. BACKEND is cuda, or cpu for the tests.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/copy_compositeexplicitautograd_dispatch.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

// clang-format off
#define DISPATCH_HEADER(name) \
    C10_STRINGIZE(ATen/ops/C10_CONCATENATE(C10_CONCATENATE(name##_, BACKEND), _dispatch).h)
// clang-format on
#include DISPATCH_HEADER(add)
#include DISPATCH_HEADER(addmm)
#include DISPATCH_HEADER(cat)
#include DISPATCH_HEADER(div)
#include DISPATCH_HEADER(mm)
#include DISPATCH_HEADER(mul)
#include DISPATCH_HEADER(neg)
#include DISPATCH_HEADER(sub)

#include <algorithm>
#include <bit>
#include <chrono>

namespace slowcase {

#include "common/native/plan.h"
#include "common/native/calls.h"
#include "common/native/operation.h"
#include "common/native/overrides.h"

// Appends a value to the operands. Returns false if it is neither a plain tensor nor a number that C++ can hold.
bool read_operand(PyObject* value, Operands& operands) {
    int overflows = 0;
    if (THPVariable_CheckExact(value))
        operands.push_back({&THPVariable_Unpack(value)});
    else if (PyFloat_CheckExact(value))
        operands.push_back({nullptr, PyFloat_AS_DOUBLE(value)});
    else if (PyBool_Check(value))
        operands.push_back({nullptr, value == Py_True});
    else if (PyLong_CheckExact(value))
        operands.push_back({nullptr, int64_t(PyLong_AsLongLongAndOverflow(value, &overflows))});
    else
        return false;
    return !overflows;
}

// Runs a call from Python's objects. The result is undefined for a call that is not to be ours.
at::Tensor run(Operation& operation, PyObject* values, PyObject* option, PyObject* out, bool insist) {
    Operands operands;
    int overflows = 0;
    const bool is_plain = PyLong_CheckExact(option) && (out == Py_None || THPVariable_CheckExact(out));
    const int64_t number = is_plain ? PyLong_AsLongLongAndOverflow(option, &overflows) : 0;
    if (!is_plain || overflows) return {};
    py::object held;
    if (PyList_Check(values) || PyTuple_Check(values)) {
        held = py::tuple(py::reinterpret_borrow<py::object>(values));  // another thread may change a list
        for (PyObject* value : c10::ArrayRef(PySequence_Fast_ITEMS(held.ptr()), PyTuple_GET_SIZE(held.ptr())))
            if (!read_operand(value, operands)) return {};
    } else if (PyDict_CheckExact(values) && operation.kind != Operation::CAT) {  // a call's own keywords
        for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(values))
            if (!read_operand(value.ptr(), operands)) return {};
    }
    const py::gil_scoped_release launching_may_wait;
    return operation.run(operands, number, out == Py_None ? nullptr : &THPVariable_Unpack(out), insist);
}

// Python calls this without pybind11, whose dispatch is a tenth of a small call.
PyObject* run_from_python(PyObject* capsule, PyObject* const* arguments, Py_ssize_t) {
    try {
        Operation& operation = *(Operation*)PyCapsule_GetPointer(capsule, nullptr);
        return THPVariable_Wrap(
            run(operation, arguments[0], arguments[1], arguments[2], arguments[3] == Py_True));
    } catch (py::error_already_set& error) {
        error.restore();
    } catch (...) {
        torch::translate_exception_to_python(std::current_exception());  // such as torch.OutOfMemoryError
    }
    return nullptr;
}

// Returns the function that takes the place of `Operation.run` in calls.py.
py::object runner(py::object planner, std::string gradient, std::vector<Numbers> reads,
                  py::object differentiate) {
    if (!expression_gradients && !differentiate.is_none()) expression_gradients = differentiate.release();
    static PyMethodDef method = {"run", (PyCFunction)run_from_python, METH_FASTCALL};
    const py::capsule owner(new Operation(planner, gradient, reads), [](void* operation) {
        // A matmul's operation is kept for good, since its backward passes use it.
        if (((Operation*)operation)->kind != Operation::MATMUL) delete (Operation*)operation;
    });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, owner.ptr()));
}

PYBIND11_MODULE(slowcase_launcher, module) {
    module.def("connect",
               [](std::array<uintptr_t, 6> functions) { driver = std::bit_cast<Driver>(functions); });
    module.def("runner", runner);
    module.def("install", install);
    module.def("switch", [](bool is_on, bool takes_matmuls, int64_t least_bytes) {
        patch->is_on = is_on, patch->takes_matmuls = takes_matmuls, patch->least_bytes = least_bytes;
    });
    module.def("taken", [] { return Numbers(std::begin(patch->taken), std::end(patch->taken)); });
}

}  // namespace slowcase
