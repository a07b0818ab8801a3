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
        wake();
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
        unfinished_ = pieces;
        for (int id = 0; id < threads(); ++id) {
            const uint64_t begin = int64_t{pieces} * id / threads(), end = int64_t{pieces} * (id + 1) / threads();
            ranges_[id].bounds = end << 32 | begin;
        }
        if (sleepers_ > 0) wake();
        work(0);
        for (int spins = 0; unfinished_ > 0; ++spins) relax(spins);
    }

private:
    using Clock = std::chrono::steady_clock;
    // Long enough to span the Python between two engine steps.
    static constexpr auto kSpinBeforeSleep = std::chrono::microseconds(500);

    struct alignas(kCacheLine) Range {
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
    bool work(int id) {
        int done = 0;
        for (int offset = 0; offset < threads(); ++offset) {
            Range& range = ranges_[(id + offset) % threads()];
            for (int piece; (piece = range.take(offset == 0)) >= 0; ++done) call_(body_, piece);
        }
        if (done) unfinished_ -= done;
        return done;
    }

    void help(int id) {
        while (!stopping_) {
            const auto deadline = Clock::now() + kSpinBeforeSleep;
            for (int spins = 0; !work(id); ++spins) {
                relax(spins);
                if (spins % 64 != 63 || Clock::now() < deadline) continue;
                const int alarm = alarm_;
                ++sleepers_;
                if (!stopping_ && !work(id)) alarm_.wait(alarm);
                --sleepers_;
                break;
            }
        }
    }

    void wake() {
        ++alarm_;
        alarm_.notify_all();
    }

    static void relax(int spins) {
        if (spins > 256) return std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }

    std::vector<Range> ranges_;
    std::vector<std::thread> helpers_;
    const void* body_ = nullptr;
    void (*call_)(const void*, int) = nullptr;
    alignas(kCacheLine) std::atomic<int> unfinished_{0};
    alignas(kCacheLine) std::atomic<int> sleepers_{0}, alarm_{0};
    std::atomic<bool> stopping_{false};
};

}  // namespace aviary::AVIARY_ISA
