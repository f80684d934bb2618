// Plays a growing list of MP4 segments as one video, holding only those near the playhead.
import { element } from "./dom.js";
import { Relay } from "./relay.js";

const BEHIND = 10; // seconds
const AHEAD = 20;

function mediaType(bytes) {
  const at = new TextDecoder("latin1").decode(bytes.subarray(0, 4096)).indexOf("avcC") + 5;
  const profile = [...bytes.subarray(at, at + 3)].map((byte) => byte.toString(16).padStart(2, "0"));
  return `video/mp4; codecs="avc1.${profile.join("")}"`;
}

function updated(buffer, change) {
  return new Promise((resolve, reject) => {
    buffer.onupdateend = resolve;
    buffer.onerror = () => reject(new Error("the browser could not read a segment"));
    change();
  });
}

// Asking for a blob that the page's policy forbids would log an error, so the policy is read first.
const mayUseMediaSource = fetch(import.meta.url, { method: "HEAD", cache: "no-store" }).then((response) => {
  const policy = response.headers.get("Content-Security-Policy") ?? "";
  const rule = /media-src[^;]*/.exec(policy) ?? /default-src[^;]*/.exec(policy);
  return "MediaSource" in window && (!rule || rule[0].includes("blob:"));
});

export class Player {
  constructor(onError) {
    Object.assign(this, { onError, looping: true, segments: [] });
    this.video = this.makeVideo();
  }

  makeVideo() {
    const video = element("video", { controls: true, muted: true, autoplay: true, playsInline: true });
    for (const event of ["timeupdate", "seeking", "waiting"]) video.addEventListener(event, () => this.feed());
    return video;
  }

  set loop(on) {
    this.looping = on;
    this.video.loop = on && !this.relay;
  }

  clear() {
    if (this.video.src.startsWith("blob:")) URL.revokeObjectURL(this.video.src);
    this.relay?.close();
    Object.assign(this, { stream: null, relay: null, segments: [], complete: false, file: null });
    Object.assign(this.video, { autoplay: true, loop: this.looping });
    this.video.removeAttribute("src");
    this.video.load();
  }

  playFile(url, from = 0) {
    this.clear();
    Object.assign(this, { complete: true, file: url });
    Object.assign(this.video, { src: url, currentTime: from });
  }

  // A segment is { url, start, stop }, in seconds.
  async add(segment) {
    const segments = this.segments;
    if (segments.push(segment) === 1) {
      const allowed = await mayUseMediaSource;
      if (segments !== this.segments) return;
      if (allowed) this.openStream();
      else if (this.file) this.playFile(this.file);
      else this.relay = new Relay(this, segments);
    }
    this.relay?.grown();
    this.feed();
  }

  openStream() {
    const source = new MediaSource();
    this.stream = { source, held: new Set(), busy: false };
    source.addEventListener("sourceopen", () => this.feed());
    this.video.src = URL.createObjectURL(source);
  }

  seek(seconds) {
    if (this.relay) this.relay.seek(seconds);
    else this.video.currentTime = seconds;
  }

  // No more segments will come. `file` is the whole video, if there is one.
  finish(file) {
    Object.assign(this, { complete: true, file });
    if (this.relay && file) this.playFile(file, this.relay.time);
    this.feed();
  }

  async feed() {
    const stream = this.stream;
    if (!stream || stream.busy || stream.source.readyState === "closed") return;
    stream.busy = true;
    try {
      while (stream === this.stream && (await this.step(stream)));
      stream.busy = false;
    } catch (error) {
      if (stream === this.stream) this.onError(error);
    }
  }

  // Makes one change to the buffer, and says whether there was one to make.
  async step(stream) {
    const { source, held } = stream;
    const segments = this.segments;
    const now = this.video.currentTime;
    const last = segments.at(-1);
    const looping = this.complete && this.video.loop && now + AHEAD > last.stop;
    const near = ({ start, stop }) => stop > now - BEHIND && start < now + AHEAD;
    const wanted = (segment) => near(segment) || (looping && segment === segments[0]);
    const stale = [...held].find((segment) => !wanted(segment));
    if (stale) {
      held.delete(stale);
      await updated(stream.buffer, () => stream.buffer.remove(Math.max(0, stale.start - 1e-3), stale.stop - 1e-3));
      return true;
    }
    if (source.readyState === "open" && !(source.duration >= last.stop - 1e-3)) source.duration = last.stop;
    const missing = segments.filter((segment) => wanted(segment) && !held.has(segment));
    const next = missing.find((segment) => segment.stop > now) ?? missing[0];
    if (next) {
      const response = await fetch(next.url);
      if (!response.ok) throw new Error(`a segment is gone (${response.status})`);
      const bytes = new Uint8Array(await response.arrayBuffer());
      stream.buffer ??= source.addSourceBuffer(mediaType(bytes));
      stream.buffer.timestampOffset = next.start;
      await updated(stream.buffer, () => stream.buffer.appendBuffer(bytes));
      held.add(next);
      return true;
    }
    // Ending the stream cuts the video at what is buffered, so it waits until that includes the last segment.
    if (this.complete && held.has(last) && source.readyState === "open") source.endOfStream();
    return false;
  }
}
