// Trains a drafter with no Python, from lines of {"input_ids": [...], "loss_mask": [...]}.
#include <fstream>
#include <iostream>
#include <span>

#include "blockdraft/train.h"

using namespace blockdraft;

namespace {

std::vector<Row> read_rows(const std::string& path) {
  std::ifstream file(path);
  require(file.is_open(), "Cannot open ", path, ".");
  std::vector<Row> rows;
  for (std::string line; std::getline(file, line);) {
    const std::string origin = concat(path, ":", rows.size() + 1);
    const Config row(parse_json(line, origin), origin);
    rows.push_back({row.get<std::vector<int32_t>>("input_ids"), row.get<std::vector<uint8_t>>("loss_mask")});
  }
  return rows;
}

void train(std::span<char*> arguments) {
  require(arguments.size() == 2, "Usage: train_from_rows SETTINGS.json ROWS.jsonl");
  TrainingRun training(TrainSettings::from_json(read_json(arguments[0])));
  TokenRows rows = TokenRows::copy_of(read_rows(arguments[1]), training.config().target.vocabulary, arguments[1]);
  const Observer observer{.warn = [](const std::string& message) { std::cerr << "warning: " << message << '\n'; },
                          .on_metrics = [](const Json& line) { std::cerr << line << '\n'; }};
  const ReplySettings held_out_replies{.max_new_tokens = 128};
  std::cout << training.run({.rows = std::move(rows), .replies = held_out_replies}, observer) << '\n';
}

}  // namespace

int main(int count, char** arguments) {
  try {
    train({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return dynamic_cast<const UserError*>(&error) ? 2 : 1;
  }
}
