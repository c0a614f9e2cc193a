#include "accelerator/cpu/stream.h"

#include <pthread.h>

#include <algorithm>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "base/blocking_queue.h"
#include "base/error.h"

namespace shardline::accelerator::cpu {
namespace {

using Task = std::function<void()>;

// On the CPU every operation is host code, so streams differ only in when they run it.
class HostStream : public Stream {
 public:
  void copy(ConstByteSpan source, ByteSpan destination) override {
    SHARDLINE_CHECK(source.size() == destination.size());
    launch_host_function(
        [source, destination] { std::copy(source.begin(), source.end(), destination.begin()); });
  }
  void fill_zero(ByteSpan bytes) override {
    launch_host_function([bytes] { std::fill(bytes.begin(), bytes.end(), std::byte{0}); });
  }
  void wait_event(const Event& event) override {
    launch_host_function([event] { event.synchronize(); });
  }
};

class InlineStream final : public HostStream {
 public:
  void launch_host_function(Task task) override { task(); }
  Event record_event() override { return {}; }
};

class HostEvent final : public Event::State {
 public:
  bool is_done() const override {
    return future_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void synchronize() const override { future_.get(); }

  void mark_completed(const std::exception_ptr& error) {
    error ? promise_.set_exception(error) : promise_.set_value();
  }

 private:
  std::promise<void> promise_;
  std::shared_future<void> future_ = promise_.get_future();
};

class ThreadStream final : public HostStream {
 public:
  explicit ThreadStream(std::string_view name)
      : thread_([this](const std::stop_token& stop_token) { run_worker_loop(stop_token); }) {
    constexpr std::size_t kMaxThreadNameLength = 15;
    pthread_setname_np(thread_.native_handle(),
                       std::string(name.substr(0, kMaxThreadNameLength)).c_str());
  }

  void launch_host_function(Task task) override { queue_.push({.task = std::move(task)}); }

  Event record_event() override {
    auto event = std::make_shared<HostEvent>();
    queue_.push({.event = event});
    return Event(event);
  }

 private:
  // Exactly one of the fields is set.
  struct Entry {
    Task task;
    std::shared_ptr<HostEvent> event;
  };

  void run_worker_loop(const std::stop_token& stop_token) {
    std::exception_ptr error;
    while (const std::optional<Entry> entry = queue_.pop(stop_token)) {
      try {
        if (entry->event) entry->event->mark_completed(error);
        if (entry->task && !error) entry->task();
      } catch (...) {
        error = std::current_exception();
      }
    }
  }

  BlockingQueue<Entry> queue_;
  std::jthread thread_;  // Declared last, so that it is joined before queue_ is destroyed.
};

class CapturingStream final : public HostStream {
 public:
  explicit CapturingStream(std::vector<Task>& tasks) : captured_tasks_(tasks) {}

  void launch_host_function(Task task) override { captured_tasks_.push_back(std::move(task)); }
  Event record_event() override { throw_event_in_capture_error(); }
  void wait_event(const Event& /*event*/) override { throw_event_in_capture_error(); }

 private:
  std::vector<Task>& captured_tasks_;
};

class HostGraph final : public Graph {
 public:
  void capture(const std::function<void(Stream&)>& enqueue) override {
    auto tasks = std::make_shared<std::vector<Task>>();
    CapturingStream stream(*tasks);
    enqueue(stream);
    captured_tasks_ = std::move(tasks);
  }

  void replay(Stream& stream) const override {
    if (!captured_tasks_) throw_empty_graph_error();
    stream.launch_host_function([tasks = captured_tasks_] {
      for (const Task& task : *tasks) task();
    });
  }

 private:
  std::shared_ptr<const std::vector<Task>> captured_tasks_;
};

}  // namespace

std::unique_ptr<Stream> create_thread_stream(std::string_view name) {
  return std::make_unique<ThreadStream>(name);
}

std::unique_ptr<Stream> create_inline_stream() {
  return std::make_unique<InlineStream>();
}

std::unique_ptr<Graph> create_host_graph() {
  return std::make_unique<HostGraph>();
}

}  // namespace shardline::accelerator::cpu
