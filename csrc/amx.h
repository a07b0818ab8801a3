// Intel's matrix unit: eight registers of 16 lines of 64 bytes. One instruction multiplies two and adds to a third.
//
// A row of the result depends only on that row of the left operand, so rows that nobody needs may hold anything.
#pragma once

#include "simd.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace aviary::AVIARY_ISA {

#if defined(AVIARY_AMX) || defined(AVIARY_AMX_EMULATED)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

namespace amx {

constexpr int kRows = 16, kRowBytes = 64, kBytes = kRows * kRowBytes;

// Linux keeps the registers only for a process that has asked for them.
inline bool request() {
#if defined(__x86_64__) && defined(__linux__)
    constexpr unsigned kBfloat16 = 1 << 22, kTiles = 1 << 24, kInt8 = 1 << 25, kAll = kBfloat16 | kTiles | kInt8;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kAll) == kAll && !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
#else
    return false;
#endif
}

// A left operand is [row][inputs], a right one [pair or quad of inputs][column], and sums are [row][column].
#if defined(AVIARY_AMX)

// Shapes the registers for as long as it lives. Torch may reshape them between two of our steps.
struct Scope {
    Scope() {
        struct alignas(kCacheLine) Shapes {
            uint8_t palette = 1, reserved[15] = {};
            uint16_t bytes[16] = {kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes};
            uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows};
        };
        static constexpr Shapes kShapes;
        asm volatile("ldtilecfg %0" ::"m"(kShapes));
    }
    ~Scope() { asm volatile("tilerelease"); }
};

// GCC 12's intrinsics do not tell it that they touch memory.
template <int To>
AVIARY_INLINE void load(const void* from, size_t stride = kRowBytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
}

template <int From>
AVIARY_INLINE void store(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(From) : "memory");
}

template <int Sums>
AVIARY_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Sums));
}

// Of bfloat16s, or else of signed bytes on the left and unsigned ones on the right.
template <int Sums, int Left, int Right, bool OfBytes = false>
AVIARY_INLINE void multiply() {
    if constexpr (OfBytes) asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
    else asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

#else  // The same in plain C++, for tests.

struct [[maybe_unused]] Scope {};

inline thread_local Pairs registers[8][kRows];

template <int To>
void load(const void* from, size_t stride = kRowBytes) {
    for (int row = 0; row < kRows; ++row) std::memcpy(&registers[To][row], static_cast<const char*>(from) + row * stride, sizeof(Pairs));
}

template <int From>
void store(void* to, size_t stride) {
    for (int row = 0; row < kRows; ++row) std::memcpy(static_cast<char*>(to) + row * stride, &registers[From][row], sizeof(Pairs));
}

template <int Sums>
void clear() {
    std::memset(registers[Sums], 0, sizeof registers[Sums]);
}

template <int Sums, int Left, int Right, bool OfBytes = false>
void multiply() {
    auto& own = registers;
    for (int row = 0; row < kRows; ++row) {
        for (int line = 0; line < kLanes; ++line) {
            const Pairs left = own[Left][row][line] + Pairs{}, right = own[Right][line];
            Pairs& sum = own[Sums][row];
            sum = OfBytes ? (Pairs)dot_bytes((Bytes)right, (Bytes)left, (Ints)sum) : (Pairs)dot_pairs(right, left, (Floats)sum);
        }
    }
}

#endif

// Registers 0 to 3 hold sums: a square of 32 rows and 32 columns, or a strip of 16 rows and 64 columns.
AVIARY_INLINE void clear_sums() { clear<0>(), clear<1>(), clear<2>(), clear<3>(); }

// `below` is how far the second 16 rows are from the first. In a strip, columns 32 to 63 take their place.
AVIARY_INLINE void load_sums(const void* from, size_t stride, size_t below) {
    const char* at = static_cast<const char*>(from);
    load<0>(at, stride), load<1>(at + kRowBytes, stride), load<2>(at + below, stride), load<3>(at + below + kRowBytes, stride);
}

AVIARY_INLINE void store_sums(void* to, size_t stride, size_t below) {
    char* at = static_cast<char*>(to);
    store<0>(at, stride), store<1>(at + kRowBytes, stride), store<2>(at + below, stride), store<3>(at + below + kRowBytes, stride);
}

struct Source {
    const void* data;
    size_t stride;  // Between a register's lines.
    size_t next;    // To the register with the next 16 rows of a left operand, or columns of a right one.

    const char* operator[](int index) const { return static_cast<const char*>(data) + index * next; }
};

AVIARY_INLINE void multiply_square(Source left, Source right) {
    load<4>(left[0], left.stride);
    load<6>(right[0], right.stride);
    multiply<0, 4, 6>();
    load<7>(right[1], right.stride);
    multiply<1, 4, 7>();
    load<5>(left[1], left.stride);
    multiply<2, 5, 6>();
    multiply<3, 5, 7>();
}

template <bool OfBytes = false>
AVIARY_INLINE void multiply_strip(Source left, Source right) {
    load<4>(left[0], left.stride);
    load<5>(right[0], right.stride);
    multiply<0, 4, 5, OfBytes>();
    load<6>(right[1], right.stride);
    multiply<1, 4, 6, OfBytes>();
    load<7>(right[2], right.stride);
    multiply<2, 4, 7, OfBytes>();
    load<5>(right[3], right.stride);
    multiply<3, 4, 5, OfBytes>();
}

}  // namespace amx
}  // namespace aviary::AVIARY_ISA
