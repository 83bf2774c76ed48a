// Requests the rows of the coming micro-batches, so that the servers work while the drafter trains.
#pragma once

#include <list>
#include <map>

#include "features/server/state_file.h"

namespace blockdraft {

/// Each call gives the rows of the next micro-batch that the target workers will ask for, or nothing at the end.
using UpcomingRows = std::function<std::optional<TokenLists>()>;

/// Rows are found by their tokens, and one that was not foreseen is requested when it is asked for. Any thread may use
/// it.
class ReadAhead {
 public:
  ReadAhead(ServerClient& client, StateLayout layout)
      : client_(client), layout_(std::move(layout)), servers_(client.servers()) {}

  ServerClient& client() const { return client_; }
  const StateLayout& layout() const { return layout_; }

  /// From now on, so many micro-batches are listed and not yet taken. Their rows are requested in order, until they
  /// have the tokens of as many full micro-batches, and there is one more row than servers. That bounds the servers'
  /// files.
  void start(UpcomingRows upcoming, int64_t micro_batches, int64_t batch_tokens);

  /// [tokens, layer ids, H]. A row of token 0 alone is padding, for which the tensor is undefined.
  Tensor take(Tokens row);
  /// The same for the start of a long row, which stays until it is asked for whole.
  Tensor take_start(Tokens start);

 private:
  struct Pending {
    std::vector<int32_t> tokens;
    int64_t micro_batch = 0;
    std::optional<int64_t> request;
    std::mutex receiving;
    Tensor states;
  };

  Tensor take(Tokens tokens, bool may_go_on);
  std::shared_ptr<Pending> find(Tokens tokens, bool may_go_on);
  void list_more();
  void request_more();
  void request(Pending& row);

  ServerClient& client_;
  StateLayout layout_;
  int64_t servers_;

  std::mutex mutex_;  // for all below
  UpcomingRows upcoming_;
  int64_t most_micro_batches_ = 0;
  int64_t most_tokens_ = 0;
  int64_t listed_ = 0;
  int64_t requested_rows_ = 0;  // and not yet taken whole
  int64_t requested_tokens_ = 0;
  std::map<int64_t, int64_t> rows_left_;  // of each micro-batch that has any
  std::list<std::shared_ptr<Pending>> pending_;
};

}  // namespace blockdraft
