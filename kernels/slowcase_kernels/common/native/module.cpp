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

#define DISPATCH_HEADER(name) C10_STRINGIZE(ATen/ops/C10_CONCATENATE(C10_CONCATENATE(name##_, BACKEND), _dispatch).h)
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

namespace slowcase {

#include "common/native/plan.h"
#include "common/native/calls.h"
#include "common/native/operation.h"
#include "common/native/overrides.h"

// False if one is neither a plain tensor nor a number that C++ can hold.
bool read_operands(PyObject* values, Operands& operands) {
    for (PyObject* value : c10::ArrayRef(PySequence_Fast_ITEMS(values), PySequence_Fast_GET_SIZE(values))) {
        int overflows = 0;
        if (THPVariable_CheckExact(value)) operands.push_back({&THPVariable_Unpack(value)});
        else if (PyFloat_CheckExact(value)) operands.push_back({nullptr, PyFloat_AS_DOUBLE(value)});
        else if (PyBool_Check(value)) operands.push_back({nullptr, value == Py_True});
        else if (PyLong_CheckExact(value)) operands.push_back({nullptr, int64_t(PyLong_AsLongLongAndOverflow(value, &overflows))});
        else return false;
        if (overflows) return false;
    }
    return true;
}

py::object run(Operation& operation, py::handle values, py::handle option, py::handle out, bool insist) {
    Operands operands;
    int overflows = 0;
    const bool is_plain = PyLong_CheckExact(option.ptr()) && (out.is_none() || THPVariable_CheckExact(out.ptr()));
    const int64_t number = is_plain ? PyLong_AsLongLongAndOverflow(option.ptr(), &overflows) : 0;
    if (!is_plain || overflows || !(PyList_Check(values.ptr()) || PyTuple_Check(values.ptr()))) return py::none();
    const py::tuple held = py::reinterpret_borrow<py::object>(values);  // another thread may change a list
    if (!read_operands(held.ptr(), operands)) return py::none();
    at::Tensor result;
    {
        const py::gil_scoped_release launching_may_wait;
        result = operation.run(operands, number, out.is_none() ? nullptr : &THPVariable_Unpack(out.ptr()), insist);
    }
    return result.defined() ? py::cast(result) : py::none();
}

PYBIND11_MODULE(slowcase_launcher, module) {
    py::register_local_exception_translator([](std::exception_ptr error) {  // such as torch.OutOfMemoryError
        torch::translate_exception_to_python(error);
    });
    module.def("connect", [](std::array<uintptr_t, 5> functions) { driver = std::bit_cast<Driver>(functions); });
    py::class_<Operation>(module, "Operation", py::module_local()).def(py::init<py::object, std::string, std::vector<Numbers>>()).def("run", run);
    module.def("install", install);
    module.def("switch", [](bool is_on, bool takes_products, int64_t least_bytes) {
        patch->is_on = is_on, patch->takes_products = takes_products, patch->least_bytes = least_bytes;
    });
    module.def("taken", [] { return Numbers(std::begin(patch->taken), std::end(patch->taken)); });
}

}  // namespace slowcase
