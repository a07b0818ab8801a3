// Threads that share out the pieces of one job.
//
// Each thread has a range of pieces, so that it reads memory in order, and takes from the others'
// ranges once its own is empty. Nobody waits for a thread that holds no piece: Ray's processes
// share our cores, and any thread may be descheduled.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "simd.h"

namespace aviary::AVIARY_ISA {

class Pool {
public:
    explicit Pool(int threads) : ranges_(threads) {
        for (int id = 1; id < threads; ++id) helpers_.emplace_back([this, id] { help(id); });
    }

    ~Pool() {
        stopping_ = true;
        announce();
        for (auto& helper : helpers_) helper.join();
    }

    int threads() const { return ranges_.size(); }

    // Calls `body(piece)` for each piece below `pieces`. One job runs at a time.
    template <class Body>
    void run(int pieces, const Body& body) {
        if (pieces <= 1 || threads() == 1) {
            for (int piece = 0; piece < pieces; ++piece) body(piece);
            return;
        }
        body_ = &body;
        call_ = [](const void* body, int piece) { (*static_cast<const Body*>(body))(piece); };
        unfinished_.store(pieces, std::memory_order_relaxed);
        for (int id = 0; id < threads(); ++id) {
            const uint64_t begin = int64_t{pieces} * id / threads(), end = int64_t{pieces} * (id + 1) / threads();
            ranges_[id].bounds.store(end << 32 | begin, std::memory_order_release);
        }
        announce();
        work(0);
        for (int spins = 0; unfinished_ > 0; ++spins) relax(spins);
    }

private:
    using Clock = std::chrono::steady_clock;
    // Long enough to span the Python between two engine steps.
    static constexpr auto kSpinBeforeSleep = std::chrono::microseconds(500);
    static constexpr int kApart = 2 * kCacheLine;  // Lines are fetched in twos.

    struct alignas(kApart) Range {
        std::atomic<uint64_t> bounds{0};  // End in the upper half, begin in the lower.

        // The owner takes from the front and the others from the back. Returns -1 when empty.
        int take(bool front) {
            for (uint64_t seen = bounds;;) {
                const uint32_t begin = seen, end = seen >> 32;
                if (begin >= end) return -1;
                if (bounds.compare_exchange_weak(seen, front ? seen + 1 : seen - (uint64_t{1} << 32)))
                    return front ? begin : end - 1;
            }
        }
    };

    // The job is read only while holding a piece of it, so it cannot have been replaced.
    void work(int id) {
        int done = 0;
        for (int offset = 0; offset < threads(); ++offset) {
            Range& range = ranges_[(id + offset) % threads()];
            for (int piece; (piece = range.take(offset == 0)) >= 0; ++done) call_(body_, piece);
        }
        if (done) unfinished_ -= done;
    }

    // An idle thread watches one line. Watching the ranges would take each from its owner at every piece.
    void help(int id) {
        for (int seen = 0; !stopping_;) {
            const auto deadline = Clock::now() + kSpinBeforeSleep;
            for (int spins = 0; jobs_ == seen; ++spins) {
                relax(spins);
                if (spins % 64 != 63 || Clock::now() < deadline) continue;
                ++sleepers_;
                jobs_.wait(seen);
                --sleepers_;
            }
            seen = jobs_;
            work(id);
        }
    }

    void announce() {
        ++jobs_;
        if (sleepers_ > 0) jobs_.notify_all();
    }

    static void relax(int spins) {
        if (spins > 256) return std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    std::vector<Range> ranges_;
    std::vector<std::thread> helpers_;
    std::atomic<bool> stopping_{false};
    alignas(kApart) std::atomic<int> jobs_{0};
    const void* body_ = nullptr;
    void (*call_)(const void*, int) = nullptr;
    alignas(kApart) std::atomic<int> unfinished_{0};
    alignas(kApart) std::atomic<int> sleepers_{0};
};

}  // namespace aviary::AVIARY_ISA
