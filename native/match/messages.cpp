// The matching of sends with receives: by receiver and tag, first in, first out.
#include <numeric>

#include "match/matcher.hpp"

namespace aiocoll {
namespace {

Failure withdrawal_of_post(const Record& record, std::vector<int> missing) {
  Failure failure = withdrawal(record, std::move(missing));
  failure.of_send = record.kind == Kind::Send;
  return failure;
}

}  // namespace

const std::string& Matcher::channel_key(const Record& record) {
  const int16_t receiver = record.kind == Kind::Send ? record.peer : record.rank;
  const size_t bytes = sizeof receiver + record.key_bytes;
  if (lookup_.size() != bytes) lookup_.resize(bytes);
  std::memcpy(lookup_.data(), &receiver, sizeof receiver);
  record.key().copy(lookup_.data() + sizeof receiver, record.key_bytes);
  return lookup_;
}

void Matcher::post(const Record& record, Op* mine) {
  const bool sending = record.kind == Kind::Send;
  const int sender = sending ? record.rank : record.peer;
  Post post;  // With braces, all of it would be zeroed first, which is a fifth of this function.
  static_cast<Caller&>(post) = {record.rank, record.serial, mine};
  post.peer = record.peer;
  post.time_ns = record.time_ns;
  post.extent = record.number;
  post.position = next_position_++;
  post.flags = record.flags;
  post.signature = record.text();
  if (sending && (rank_ == kAnyRank || rank_ == record.peer)) post.payload = record.payload();
  if (record.type == Record::Refusal) post.failure = withdrawal_of_post(record, {});

  auto entry = space_->channels.find(channel_key(record));
  if (entry == space_->channels.end() && spare_channel_) {
    spare_channel_.key() = lookup_;
    entry = space_->channels.insert(std::move(spare_channel_)).position;
  } else if (entry == space_->channels.end()) {
    entry = space_->channels.try_emplace(lookup_).first;
  }
  Channel& channel = entry->second;
  if (auto* partners = partners_of(post, sending ? channel.receives : channel.sends, sender)) {
    sending ? pair(post, partners->front()) : pair(partners->front(), post);
    partners->pop_front();
    --channel.posts;
  } else if (const Failure why = hopeless(post)) {
    if (!post.failure) verdicts_.failed(post, why);
  } else {
    post.keep();
    (sending ? channel.sends : channel.receives)[sender].push_back(std::move(post));
    ++channel.posts;
  }
  release(entry);
}

// The queue that starts with the oldest post which can pair with this one, if there is any.
std::deque<Post>* Matcher::partners_of(const Post& post, Channel::Side& side, int sender) const {
  std::deque<Post>* oldest = nullptr;
  auto consider = [&](std::deque<Post>& posts) {
    if (posts.empty()) return;
    if (!oldest || posts.front().position < oldest->front().position) oldest = &posts;
  };
  if (post.peer == kAnyRank) {
    for (auto& [from, posts] : side) consider(posts);
    return oldest;
  }
  for (const int from : {sender, kAnyRank}) {
    if (const auto found = side.find(from); found != side.end()) consider(found->second);
  }
  return oldest;
}

void Matcher::pair(const Post& send, const Post& receive) {
  if (send.failure || receive.failure) {
    if (!send.failure) verdicts_.failed(send, receive.failure);
    if (!receive.failure) verdicts_.failed(receive, send.failure);
  } else if (starts_with(send.signature, receive.signature) ||
             starts_with(without_listing(send.signature), without_listing(receive.signature))) {
    if (is_external(send.flags) && send.rank != receive.rank) {
      ++external_messages_[send.rank];
      ++external_messages_[receive.rank];
    }
    verdicts_.paired(send, receive, reserve_steps(send.extent));
  } else {
    const Failure mismatch{Code::Mismatch, 0, Reason::None, {send.rank, receive.rank},
                           {std::string(send.signature), std::string(receive.signature)}};
    verdicts_.failed(send, mismatch);
    verdicts_.failed(receive, mismatch);
  }
}

// A withdrawn send keeps its place, so that no receive takes a later message for it. A withdrawn
// receive leaves no trace: the message goes to the next one.
void Matcher::withdraw_post(const Record& record) {
  const auto entry = space_->channels.find(channel_key(record));
  if (entry == space_->channels.end()) return;
  Channel& channel = entry->second;
  const bool sending = record.kind == Kind::Send;
  auto& posts = sending ? channel.sends[record.rank] : channel.receives[record.peer];
  const auto post = std::partition_point(posts.begin(), posts.end(), [&](const Post& each) {
    return each.serial < record.serial;
  });
  if (post == posts.end() || post->serial != record.serial || post->failure) return;

  std::vector<int> missing{post->peer};
  if (post->peer == kAnyRank) {
    missing.resize(size_);
    std::iota(missing.begin(), missing.end(), 0);
    missing.erase(missing.begin() + post->rank);
  }
  post->failure = withdrawal_of_post(record, std::move(missing));
  post->signature = post->payload = {};
  post->kept.reset();
  verdicts_.failed(*post, post->failure);
  if (sending) return;
  posts.erase(post);
  --channel.posts;
  release(entry);
}

void Matcher::release(Channels::iterator channel) {
  if (channel->second.posts) return;
  constexpr size_t kFewQueues = 8;
  auto& [sends, receives, posts] = channel->second;
  if (sends.size() + receives.size() > kFewQueues) channel->second = {};
  spare_channel_ = space_->channels.extract(channel);
}

// Why no partner can come, if none can.
Failure Matcher::hopeless(const Post& post) const {
  if (use_ && use_->first_exit >= 0) {
    auto has_exited = [&](int rank) { return use_->ranks[rank] == ScopeUse::Exited; };
    if (post.peer != kAnyRank && has_exited(post.peer)) return exited(post.peer);
    const bool is_alone = use_->ended - has_exited(post.rank) == size_ - 1;
    if (post.peer == kAnyRank && is_alone) return exited(use_->first_exit);
  }
  if (post.peer != kAnyRank) return has_left_[post.peer] ? gone({post.peer}) : Failure();
  return size_ > 1 && int(departed_.size()) == size_ - 1 ? gone(departed_) : Failure();
}

void Matcher::drop_posts_of(int rank) {
  auto over = [&](const Post& post) {
    if (post.rank == rank) return !post.failure;
    const Failure why = hopeless(post);
    if (why && !post.failure) verdicts_.failed(post, why);
    return bool(why);
  };
  for (auto entry = space_->channels.begin(); entry != space_->channels.end();) {
    Channel& channel = entry->second;
    channel.posts = 0;
    for (Channel::Side* side : {&channel.sends, &channel.receives}) {
      for (auto& [sender, posts] : *side) {
        posts.erase(std::remove_if(posts.begin(), posts.end(), over), posts.end());
        channel.posts += posts.size();
      }
    }
    entry = channel.posts ? std::next(entry) : space_->channels.erase(entry);
  }
}

}  // namespace aiocoll
