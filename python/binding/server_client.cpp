#include "server_client.h"

#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>

#include "features/server/producer.h"
#include "target/any_family.h"

namespace blockdraft::binding {
namespace {

class PythonClient final : public ServerClient {
 public:
  explicit PythonClient(nb::handle client) : client_(client) {}

  int64_t servers() const override { return call<int64_t>("servers"); }
  int64_t longest_row() const override { return call<int64_t>("longest_row"); }
  bool gives_final_state() const override { return call<bool>("gives_final_state"); }

  int64_t request(Tokens row) override { return call<int64_t>("request", std::vector(row.begin(), row.end())); }

  int64_t probe(Tokens row, int64_t server) override {
    return call<int64_t>("request", std::vector(row.begin(), row.end()), server);
  }

  Answer wait(int64_t request) override {
    return std::make_from_tuple<Answer>(
        call<std::tuple<std::string, Path, std::vector<int64_t>, std::vector<float>>>("wait", request));
  }

  void discard(int64_t request) override { call<void>("discard", request); }

  void generate(const std::vector<Prompt>& prompts, const ReplySettings& settings, const OnReply& on_reply,
                const std::function<void()>& on_step) override {
    const Sampling& sampling = settings.sampling;
    std::vector<int64_t> requests;
    requests.reserve(prompts.size());
    for (const Prompt& prompt : prompts) {
      requests.push_back(call<int64_t>("request_reply", prompt.tokens, sampling.key_for(prompt.key),
                                       settings.max_new_tokens, settings.stop_tokens, sampling.temperature,
                                       sampling.top_k, sampling.top_p));
    }
    for (int64_t index = 0; index < std::ssize(requests); ++index) {
      on_step();
      on_reply(index, std::make_from_tuple<Reply>(
                          call<std::tuple<std::vector<int32_t>, bool>>("wait_for_reply", requests[index])));
    }
    on_step();
  }

 private:
  /// The engine tells a mistake from a bug by the exception's type, so Python's UserError becomes its own.
  template <class Result, class... Values>
  Result call(const char* method, const Values&... values) const {
    const nb::gil_scoped_acquire gil;
    try {
      [[maybe_unused]] const nb::object result = client_.attr(method)(values...);
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
    } catch (const nb::python_error& error) {
      if (!error.matches(nb::module_::import_("blockdraft.errors").attr("UserError"))) throw;
      refuse(nb::str(error.value()).c_str());
    }
  }

  nb::handle client_;
};

int64_t read_served_features(const Path& folder, nb::handle client, const std::vector<int64_t>& taps,
                             const std::vector<TokenLists>& batches, int64_t ahead) {
  PythonClient servers(client);
  const nb::gil_scoped_release release;
  ReadAhead rows(servers, StateLayout(taps, read_target_info(folder), servers.gives_final_state()));
  std::vector<BatchTables> tables;
  int64_t capacity = 0;
  for (const TokenLists& batch : batches) {
    PackedRows packed;
    for (const auto& row : batch) packed.append({.tokens = row, .trained = std::vector<uint8_t>(row.size())});
    capacity = std::max(capacity, tables.emplace_back(make_tables(packed, {}, 1, 0, at::kCPU)).shape.tokens);
  }
  rows.start(
      [&, next = size_t{0}]() mutable { return next < batches.size() ? std::optional(batches[next++]) : std::nullopt; },
      ahead, capacity);
  const auto producer = server_producer(rows, {}, capacity, at::kCPU, at::kBFloat16);
  int64_t bytes = 0;
  for (const BatchTables& each : tables) bytes += static_cast<int64_t>(producer->produce(each, {}).nbytes());
  return bytes;
}

}  // namespace

std::shared_ptr<ServerClient> to_server_client(nb::handle client) { return std::make_shared<PythonClient>(client); }

void bind_feature_server(nb::module_& module) {
  module.def("vocabulary_shards", vocabulary_shards, nb::arg("folder"),
             "The files that hold the embedding, the head and the final norm.");
  module.def(
      "served_layer_ids",
      [](const Path& folder, const std::vector<int64_t>& taps, bool with_final_state) {
        return StateLayout(taps, read_target_info(folder), with_final_state).layer_ids;
      },
      nb::arg("folder"), nb::arg("taps"), nb::arg("with_final_state"), "Those that a feature server is launched with.");
  module.def("read_served_features", read_served_features, nb::arg("folder"), nb::arg("client"), nb::arg("taps"),
             nb::arg("batches"), nb::arg("ahead"),
             "Does a target worker's part with no drafter, to measure it. Returns the bytes of the features in bf16.");
}

}  // namespace blockdraft::binding
