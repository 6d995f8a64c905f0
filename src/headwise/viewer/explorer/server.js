// Exact weights from the server that sent the page. A reply is kept under its own question, so it
// can never be shown for another one.

const REPLIES_KEPT = 64;
const TIMEOUT_SECONDS = 10;
const SLOWEST_WEIGHTS_PER_SECOND = 5e6; // a large question gets longer

/** Whether there is a server, and it has not failed. */
function isLive({ failure }) {
  return Boolean(data.live) && !failure;
}

const server = {
  replies: new Map(),
  wanted: [], // the questions that the latest drawing had no reply to, the most urgent first
  busy: false,

  /** The reply, or null until it has come. `work` is about how many weights it takes. */
  reply(route, parameters, work) {
    const url = `${route}?${new URLSearchParams(parameters)}`;
    if (!this.replies.has(url)) this.wanted.push({ url, work });
    return this.replies.get(url) ?? null;
  },

  /** One question at a time, so that those of heads that the user has passed over are never asked. */
  async askNext() {
    if (this.busy || !this.wanted.length) return;
    const [{ url, work }] = this.wanted;
    this.busy = true;
    const { reply, failure = null } = await this.ask(url, work);
    this.busy = false;
    if (reply) this.replies.set(url, reply);
    if (this.replies.size > REPLIES_KEPT) this.replies.delete(this.replies.keys().next().value);
    update({ failure });
  },

  /** The failure stands until the server answers, even if every reply that is needed is kept. */
  retry() {
    this.wanted = [{ url: "weights?layer=0&head=0&q0=0&q1=1&k0=0&k1=1", work: 0 }];
    this.askNext();
  },

  async ask(url, work) {
    const signal = AbortSignal.timeout(
      Math.round(1000 * (TIMEOUT_SECONDS + work / SLOWEST_WEIGHTS_PER_SECOND)),
    );
    try {
      const response = await fetch(url, { signal });
      if (response.status >= 500) return { failure: "error" };
      if (response.headers.get("Headwise-Run") !== data.live) return { failure: "replaced" };
      return response.ok ? { reply: parseData(await response.text()) } : { failure: "error" };
    } catch {
      return { failure: signal.aborted ? "timeout" : "stopped" };
    }
  },
};
