// Recognize a kind of call, and keep its plan. Python is asked only for kinds that are new.

constexpr size_t MOST_PLANS = 4096;
constexpr c10::DispatchKey KEY =
    std::string_view(C10_STRINGIZE(BACKEND)) == "cuda" ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;

// Says whether the tensor is dense memory of our backend, with no wrapper and no pending negation.
bool is_plain(const at::Tensor& tensor) {
    const c10::DispatchKeySet harmless =
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
    return (tensor.key_set() - harmless).highestPriorityTypeId() == KEY && tensor.has_storage();
}

// Writes all that a plan may depend on into `key`. Returns false for operands that cannot have a plan.
bool describe(std::string& key, const Operands& operands, int64_t option, const at::Tensor* out) {
    const auto add = [&](at::IntArrayRef numbers) {
        key.append((const char*)numbers.data(), 8 * numbers.size());
    };
    std::optional<c10::Device> device;
    const auto add_tensor = [&](const at::Tensor& tensor, int alignment) {
        if (!is_plain(tensor) || device.value_or(tensor.device()) != tensor.device()) return false;
        device = tensor.device();
        const int64_t offset = (uintptr_t)tensor.const_data_ptr() % alignment;
        add(tensor.dim() << 16 | int64_t(tensor.scalar_type()) << 8 | offset), add(tensor.sizes()),
            add(tensor.strides());
        return true;
    };
    key.clear();
    add({option, int64_t(operands.size()), int64_t(c10::get_default_dtype_as_scalartype())});
    for (const Operand& operand : operands)
        if (!operand.tensor)
            add(-1 - int64_t(operand.number.type()));
        else if (!add_tensor(*operand.tensor, 16))
            return false;
    if (!device || (out && !add_tensor(*out, 128))) return false;
    add(device->index());
    return true;
}

// Returns the address of a tensor's first byte, and the one after its last.
std::pair<const char*, const char*> span(const at::Tensor& tensor) {
    int64_t last = 0;
    for (int axis = 0; axis < tensor.dim(); axis++) last += (tensor.size(axis) - 1) * tensor.stride(axis);
    const char* start = (const char*)tensor.const_data_ptr();
    return {start, tensor.numel() ? start + (last + 1) * tensor.itemsize() : start};
}

// Says whether `out` is safe to write, by spans alone: views that only interleave are Python's to judge.
bool is_apart(const at::Tensor& out, const Operands& operands, bool in_place) {
    const auto [start, end] = span(out);
    return std::ranges::all_of(operands, [&, start = start, end = end](const Operand& operand) {
        if (!operand.tensor) return true;
        const at::Tensor& tensor = *operand.tensor;
        const auto [first, last] = span(tensor);
        if (last <= start || end <= first) return true;
        return in_place && first == start && last == end && tensor.sizes() == out.sizes() &&
               tensor.strides() == out.strides();
    });
}

// Asking Python costs more than torch's whole call. So once it has put a kind off, those that follow closely are put
// off here, until one has come often enough or is larger by an eighth.
class Patience {
    using Clock = std::chrono::steady_clock;
    std::unordered_map<size_t, int> sightings;
    std::chrono::duration<double> calm{0};
    Clock::time_point last_new;
    int64_t most_bytes = -1;
    int enough = 0;

  public:
    void begin(int64_t bytes, double calm_seconds, int enough_sightings) {
        most_bytes = bytes + bytes / 8, calm = decltype(calm)(calm_seconds), enough = enough_sightings,
        last_new = Clock::now();
    }

    int count(size_t kind) {
        if (sightings.size() >= MOST_PLANS) sightings.clear();
        return ++sightings[kind];
    }

    bool puts_off(int seen, int64_t bytes) {
        const Clock::time_point now = Clock::now();
        if (seen >= enough || bytes > most_bytes || now - last_new >= calm) return false;
        return last_new = now, true;
    }
};

// The plans of one operation, by the key that `describe` writes.
class Plans {
  public:
    using MaybePlan = std::shared_ptr<const Plan>;  // null for a call that is torch's

    explicit Plans(py::object planner) : planner(std::move(planner)) {}

    // Returns nothing for a kind that is new.
    std::optional<MaybePlan> find(const std::string& key) {
        const std::lock_guard lock(mutex);
        const auto kept = known.find(key);
        return kept == known.end() ? std::nullopt : std::optional(kept->second);
    }

    // Asks Python for a plan, unless the call is put off. The key is a copy, since planning may call us again.
    MaybePlan ask(std::string key, const Operands& operands, int64_t option, const at::Tensor* out,
                  bool insist) {
        int64_t bytes = 0;
        for (const Operand& operand : operands) bytes += operand.tensor ? operand.tensor->nbytes() : 0;
        std::unique_lock lock(mutex);
        const int seen = patience.count(std::hash<std::string>()(key));
        if (!insist && patience.puts_off(seen, bytes)) return nullptr;
        lock.unlock();

        const py::gil_scoped_acquire gil;
        py::list values;
        for (const auto& [tensor, number] : operands)
            values.append(tensor ? py::cast(*tensor) : py::cast(number));
        const py::object answer = planner(seen, values, option, out ? py::cast(*out) : py::none(), insist);
        if (py::isinstance<py::list>(answer)) {  // later
            const auto [calm_seconds, sightings] = answer.cast<std::pair<double, int>>();
            lock.lock();
            return patience.begin(bytes, calm_seconds, sightings), nullptr;
        }
        const MaybePlan plan = answer.is_none() ? nullptr : read_plan(answer);
        lock.lock();
        if (known.size() >= MOST_PLANS) known.clear();
        return known[key] = plan;
    }

    // Returns the call's plan, from those that are kept or else from Python.
    MaybePlan get(const Operands& operands, int64_t option, const at::Tensor* out, bool insist) {
        thread_local std::string key;
        if (!describe(key, operands, option, out)) return nullptr;
        const std::optional<MaybePlan> kept = find(key);
        return kept ? *kept : ask(key, operands, option, out, insist);
    }

  private:
    py::object planner;
    std::mutex mutex;
    Patience patience;
    std::unordered_map<std::string, MaybePlan> known;
};
