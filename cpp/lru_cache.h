// A table for each device that forgets the entries that were used longest ago.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

namespace jax_cudnn {

// Its lock covers only the bookkeeping. Work that may wait for one GPU must never hold up another, which a collective
// on the first may be waiting for; so a value has a lock of its own, and is destroyed outside the table's.
template <typename Key, typename Value>
class LruCache {
 public:
  // The value of this key, default-constructed if there was none.
  std::shared_ptr<Value> Use(int device, const Key& key) {
    const std::lock_guard lock(mutex_);
    Table& table = tables_[device];
    const auto [place, is_new] = table.places.try_emplace(key);
    if (is_new) place->second = table.order.insert(table.order.end(), {key, std::make_shared<Value>()});
    table.order.splice(table.order.end(), table.order, place->second);
    return place->second->value;
  }

  // Forgets the oldest values that no one else holds and that are idle, until at most `most` entries are left.
  void Trim(int device, size_t most, auto is_idle) {
    std::list<Entry> forgotten;
    const std::lock_guard lock(mutex_);
    Table& table = tables_[device];
    for (auto next = table.order.begin(); next != table.order.end() && table.order.size() > most;) {
      const auto entry = next++;
      if (entry->value.use_count() > 1 || !is_idle(*entry->value)) continue;
      table.places.erase(entry->key);
      forgotten.splice(forgotten.end(), table.order, entry);
    }
  }

  size_t Size(int device) {
    const std::lock_guard lock(mutex_);
    return tables_[device].order.size();
  }

 private:
  struct Entry {
    Key key;
    std::shared_ptr<Value> value;
  };
  struct Table {
    std::list<Entry> order;  // The oldest first.
    std::map<Key, typename std::list<Entry>::iterator> places;
  };
  std::mutex mutex_;
  std::map<int, Table> tables_;
};

}  // namespace jax_cudnn
