// Numbers and times, as they are shown.

export const count = (value) => Math.round(value).toLocaleString();
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const size = (bytes) => (bytes < 1e9 ? `${count(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);
// Memory is in GiB, as on the command line. Files are in GB, as on the hub.
export const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
export const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const facts = (...parts) => parts.filter(Boolean).join(" · ");

// Where a finished job's time went. `tokens` is the length of its reply, if that is text.
export function timingsOf({ timings = {}, attempts }, tokens) {
  const { queue_ms: queue, load_ms: load, first_token_ms: first, cached_tokens: cached } = timings;
  // The gateway times the last connection, which is the whole job only if it was also the first.
  const total = attempts === 1 && timings.total_ms;
  return facts(
    load > 0 && `loading ${duration(load)}`,
    queue >= 50 && `queue ${duration(queue)}`,
    tokens && first >= 0 && `first token ${duration(first)}`,
    tokens && counted(tokens, "token"),
    tokens > 1 && total > first && `${count((1000 * (tokens - 1)) / (total - first))} tokens/s`,
    cached > 0 && `${count(cached)} cached`,
    total && `${duration(total)} in all`,
    timings.takeovers > 0 && counted(timings.takeovers, "takeover"),
    attempts > 1 && "resumed",
  );
}
