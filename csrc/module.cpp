// Python bindings. aviary/kernels/native.py is the only caller: it lays the arrays out and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "attention.h"
#include "integer_linear.h"
#include "linear.h"
#include "sample.h"

namespace nb = nanobind;

namespace aviary::AVIARY_ISA {

using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using FloatArray = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using ByteArray = nb::ndarray<int8_t, nb::c_contig, nb::device::cpu>;
using IntArray = nb::ndarray<int32_t, nb::c_contig, nb::device::cpu>;

Rows rows_of(const FloatRows& array) { return {array.data(), int(array.shape(1)), size_t(array.stride(0))}; }
const float* data_of(const std::optional<FloatArray>& array) { return array ? array->data() : nullptr; }

// The fields of aviary.kernels.packing.Packed: its bytes, bits, input pairs, scales, bias, and whether it is gated.
using Packed = std::tuple<ByteArray, int, int, std::optional<FloatArray>, std::optional<FloatArray>, bool>;

template <class Body>
void with_matrix(const Packed& packed, const Body& body) {
    const auto& [bytes, bits, pairs, scales, bias, gated] = packed;
    const int panels = bytes.shape(0);
    if (bits == 16) body(Matrix{reinterpret_cast<const uint32_t*>(bytes.data()), panels, pairs});
    if (bits == 8) body(Int8Matrix{bytes.data(), data_of(scales), panels, pairs});
    if (bits == 4) body(Int4Matrix{bytes.data(), data_of(scales), panels, pairs});
}

// A forward pass, recorded once, so that no Python runs between its operations.
struct Program {
    struct Operation {
        const char* kind;
        std::function<void(Step&)> run;
        double seconds = 0;  // In the last pass.
    };

    Pool& pool;
    std::vector<Operation> operations;
    Scratch scratch;
    std::atomic<uint64_t> progress{0};

    explicit Program(Pool& pool) : pool(pool) {}

    void embed(const Packed& table, int first_token, int num_tokens, FloatRows out) {
        with_matrix(table, [&]<class Table>(Table matrix) {
            if constexpr (std::is_same_v<Table, Int4Matrix>) throw nb::value_error("Embeddings have at least 8 bits.");
            else operations.push_back({"other", Embed<Table>{matrix, first_token, num_tokens, rows_of(out)}});
        });
    }

    void linear(FloatRows x, const Packed& weight, std::optional<FloatArray> norm, float epsilon, bool add, FloatRows out) {
        const Finish finish = std::get<5>(weight) ? Finish::gate : add ? Finish::add : Finish::store;
        const Product product{rows_of(x), data_of(std::get<4>(weight)), data_of(norm), epsilon, finish, rows_of(out)};
        with_matrix(weight, [&]<class Weight>(Weight matrix) {
            if constexpr (std::is_same_v<Weight, Matrix>) operations.push_back({"products", Linear{product, matrix}});
            else operations.push_back({"products", IntegerLinear<Weight>{product, matrix}});
        });
    }

    void attention(FloatRows qkv, ByteArray cache, bool int8, FloatArray rotations, int heads, int kv_heads, int head_dim,
                   float scale, FloatRows out) {
        const auto record = [&]<class Format>(Format) {
            const auto words = reinterpret_cast<typename Format::Word*>(cache.data());
            operations.push_back({"attention", Attention<Format>{rows_of(qkv), words, rotations.data(), heads, kv_heads, head_dim, scale, rows_of(out)}});
        };
        int8 ? record(Int8Cache{}) : record(Bfloat16Cache{});
    }

    void keep_output_rows(const std::vector<FloatRows>& arrays) {
        std::vector<Rows> buffers;
        for (const auto& array : arrays) buffers.push_back(rows_of(array));
        operations.push_back({"other", [buffers](Step& step) {
            step.rows = step.batch.num_outputs;
            for (const Rows& buffer : buffers) {
                for (int row = 0; row < step.rows; ++row)
                    std::memmove(buffer[row], buffer[step.batch.output_rows[row]], buffer.width * sizeof(float));
            }
        }});
    }

    void call(nb::handle function) {
        operations.push_back({"exchanges", [function](Step& step) {
            nb::gil_scoped_acquire python;
            function(step.rows);
        }});
    }

    void run(IntArray tokens, IntArray positions, IntArray slots, IntArray starts, IntArray tables, IntArray outputs) {
        const Batch batch{tokens.data(), positions.data(), slots.data(), starts.data(), tables.data(), outputs.data(),
                          int(tables.shape(0)), int(tables.shape(1)), int(outputs.size())};
        Step step{pool, scratch, batch, int(tokens.size())};
        nb::gil_scoped_release native;
        auto before = std::chrono::steady_clock::now();
        for (Operation& operation : operations) {
            operation.run(step);
            progress.fetch_add(1, std::memory_order_relaxed);
            const auto now = std::chrono::steady_clock::now();
            operation.seconds = std::chrono::duration<double>(now - std::exchange(before, now)).count();
        }
    }

    std::map<std::string, double> timings() const {
        std::map<std::string, double> seconds;
        for (const Operation& operation : operations) seconds[operation.kind] += operation.seconds;
        return seconds;
    }
};

using DrawFields = std::tuple<int, float, int, double, double, double, uint64_t>;

std::vector<int> sample(Pool& pool, FloatRows array, const std::vector<DrawFields>& draws) {
    const Rows logits = rows_of(array);
    std::vector<int> tokens(draws.size());
    nb::gil_scoped_release native;
    pool.run(draws.size(), [&](int index) {
        thread_local Sampler sampler;
        const auto draw = std::apply([](auto... fields) { return Draw{fields...}; }, draws[index]);
        tokens[index] = sampler.draw(logits[draw.row], logits.width, draw);
    });
    return tokens;
}

// Ask the portable module: it is the one that any CPU can import.
std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        names.push_back("avx512");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.push_back("avx2");
#endif
    names.push_back("portable");
    return names;
}

void bind(nb::module_& module) {
    module.attr("LANES") = kLanes;
    module.def("instruction_sets", instruction_sets);
    module.def("page_bytes", [](int head_dim, bool int8) {
        return int8 ? Attention<Int8Cache>::page_bytes(head_dim) : Attention<Bfloat16Cache>::page_bytes(head_dim);
    });
    nb::class_<Pool>(module, "Pool").def(nb::init<int>()).def("sample", sample);
    nb::class_<Program>(module, "Program")
        .def(nb::init<Pool&>(), nb::keep_alive<1, 2>())
        .def("embed", &Program::embed)
        .def("linear", &Program::linear, nb::arg("x"), nb::arg("weight"), nb::arg("norm").none(), nb::arg("epsilon"),
             nb::arg("add"), nb::arg("out"))
        .def("attention", &Program::attention)
        .def("keep_output_rows", &Program::keep_output_rows)
        .def("call", &Program::call)
        .def("run", &Program::run)
        .def("timings", &Program::timings)
        .def("progress", [](const Program& program) { return program.progress.load(); });
}

}  // namespace aviary::AVIARY_ISA

// The indirection expands AVIARY_MODULE before nanobind pastes it into names.
#define AVIARY_DEFINE_MODULE(name) NB_MODULE(name, module) { nb::set_leak_warnings(false); aviary::AVIARY_ISA::bind(module); }
AVIARY_DEFINE_MODULE(AVIARY_MODULE)
