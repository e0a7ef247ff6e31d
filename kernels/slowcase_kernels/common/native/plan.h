// plans.py's Plan, and how it runs. It needs no CUDA header: the driver's functions come as addresses.

using Numbers = std::vector<int64_t>;

// CUlaunchAttribute and CUlaunchConfig. The attribute is programmatic stream serialization.
struct MayStartEarly {
    int id = 6;
    alignas(8) int value[16] = {1};
};
struct Configuration {
    unsigned blocks[3], threads[3], shared_bytes;
    void* stream;
    const MayStartEarly* attributes;
    unsigned attribute_count;
};

struct Driver {
    int (*launch)(const Configuration*, void* function, void** arguments, void** extra);
    int (*encode)(void* map, int type, unsigned rank, void* address, const uint64_t* sizes,
                  const uint64_t* pitches, const unsigned* box, const unsigned* steps, int interleave,
                  int swizzle, int promotion, int fill);
    int (*get_context)(void** context);
    int (*set_context)(void* context);
    int (*get_version)(int* version);
    int (*get_stream)(int32_t device, void** stream);
} driver;

void check(int status, const char* what) {
    TORCH_CHECK(!status, "slowcase_kernels: ", what, " gave CUDA error ", status);
}

// An operand of a call: a tensor, or else a number.
struct Operand {
    const at::Tensor* tensor = nullptr;
    c10::Scalar number;
};
using Operands = c10::SmallVector<Operand, 4>;

// A piece of a kernel's arguments, as in plans.py.
struct Part {
    char kind;  // bytes, addresses, a map, or a scalar's code in Python's struct
    std::string bytes;
    Numbers numbers;

    // Writes the part for one call, and returns the end of what it has written.
    char* write(char* to, const Operands& operands, c10::ArrayRef<char*> addresses) const {
        const auto put = [&](auto value) { return memcpy(to, &value, sizeof value), to += 8; };
        if (kind == 'b') return std::copy(bytes.begin(), bytes.end(), to);
        if (kind == 'a') {
            for (size_t i = 1; i < numbers.size(); i++) put(addresses[numbers[i]] + numbers[0]);
            return to;
        }
        if (kind == 'm') {  // as in tensor_maps.py
            constexpr int UINT16 = 1, SWIZZLE_128B = 3;
            const uint64_t sizes[] = {uint64_t(numbers[1]), uint64_t(numbers[2])}, pitch = 2 * numbers[3];
            const unsigned box[] = {64, unsigned(numbers[4])}, steps[] = {1, 1};
            char* const address = addresses[numbers[0]] + numbers[5];
            check(driver.encode(to, UINT16, 2, address, sizes, &pitch, box, steps, 0, SWIZZLE_128B, 0, 0),
                  "describing a matrix");
            return to + 128;
        }
        const c10::Scalar& number = operands[numbers[0]].number;
        if (kind == 'I' || kind == 'Q')
            return put(kind == 'I' ? uint32_t(number.toLong()) : uint64_t(number.toLong()));
        const double value = numbers[1] ? 1 / number.toDouble() : number.toDouble();
        return kind == 'd' ? put(value) : put(uint64_t(std::bit_cast<uint32_t>(float(value))));
    }
};

struct Launch {
    uintptr_t function, context;
    unsigned blocks, threads, shared_bytes;
    bool starts_early;
    std::vector<Part> parts;
};

// Makes a context current for a scope. A thread that has not used the GPU has no context, and one that uses another GPU
// has the wrong one.
struct InContext {
    void *wanted, *before = nullptr;

    InContext(uintptr_t context) : wanted((void*)context) {
        check(driver.get_context(&before), "asking for the context");
        if (before != wanted) check(driver.set_context(wanted), "setting the context");
    }
    ~InContext() {
        if (before && before != wanted) driver.set_context(before);
    }
};

struct Plan {
    c10::Device device;
    Numbers shape, strides;
    c10::ScalarType dtype;
    std::vector<Launch> launches;
    Numbers scratch;
    bool in_place;

    at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef steps, c10::ScalarType type) const {
        return at::detail::C10_CONCATENATE(empty_strided_, BACKEND)(sizes, steps,
                                                                    at::TensorOptions(device).dtype(type));
    }

    at::Tensor run(const Operands& operands, const at::Tensor* out) const {
        const at::Tensor result = out ? *out : allocate(shape, strides, dtype);
        if (launches.empty()) return result;
        c10::SmallVector<char*, 16> addresses;
        for (const Operand& operand : operands)
            addresses.push_back(operand.tensor ? (char*)operand.tensor->const_data_ptr() : nullptr);
        addresses.push_back((char*)result.mutable_data_ptr());
        c10::SmallVector<at::Tensor, 3> buffers;
        for (int64_t size : scratch)
            addresses.push_back(
                (char*)buffers.emplace_back(allocate({size}, {1}, at::kByte)).mutable_data_ptr());

        void* stream;
        check(driver.get_stream(device.index(), &stream), "asking for the stream");
        const InContext context(launches[0].context);
        alignas(128) char arguments[32 << 10];  // all that a launch can take
        void* parameters[32];                   // the driver reads as many as the kernel has
        for (size_t i = 0; i < std::size(parameters); i++) parameters[i] = arguments + 8 * i;
        for (const Launch& launch : launches) {
            char* end = arguments;
            for (const Part& part : launch.parts) end = part.write(end, operands, addresses);
            static const MayStartEarly early;
            const Configuration configuration = {
                {launch.blocks, 1, 1}, {launch.threads, 1, 1}, launch.shared_bytes, stream, &early,
                launch.starts_early};
            check(driver.launch(&configuration, (void*)launch.function, parameters, nullptr), "a launch");
        }
        return result;
    }
};

// Reads a plan from what `described` in __init__.py returns.
std::shared_ptr<const Plan> read_plan(py::handle described) {
    using LaunchTuple = std::tuple<uintptr_t, uintptr_t, unsigned, unsigned, unsigned, bool,
                                   std::vector<std::tuple<char, std::string, Numbers>>>;
    auto [device, shape, strides, dtype, tuples, scratch, in_place] = described.cast<
        std::tuple<py::object, Numbers, Numbers, c10::ScalarType, std::vector<LaunchTuple>, Numbers, bool>>();
    int version;
    check(driver.get_version(&version), "asking for the driver's version");
    const bool graphs_can_start_early = version >= 12030;
    std::vector<Launch> launches;
    for (auto& [function, context, blocks, threads, shared_bytes, starts_early, parts] : tuples) {
        launches.push_back(
            {function, context, blocks, threads, shared_bytes, starts_early && graphs_can_start_early});
        for (auto& [kind, bytes, numbers] : parts) launches.back().parts.push_back({kind, bytes, numbers});
    }
    return std::make_shared<Plan>(
        Plan{device.cast<c10::Device>(), shape, strides, dtype, launches, scratch, in_place});
}
