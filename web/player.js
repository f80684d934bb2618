// Plays a growing list of MP4 segments as one video, holding only those near the playhead.
import { element } from "./dom.js";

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

export class Player {
  constructor(onError) {
    this.video = element("video", { controls: true, muted: true, autoplay: true, loop: true, playsInline: true });
    this.onError = onError;
    for (const event of ["timeupdate", "seeking", "waiting"]) this.video.addEventListener(event, () => this.feed());
    this.clear();
  }

  clear() {
    if (this.video.src.startsWith("blob:")) URL.revokeObjectURL(this.video.src);
    this.video.removeAttribute("src");
    this.video.load();
    this.stream = null;
  }

  playFile(url) {
    this.clear();
    this.video.src = url;
  }

  // A segment is { url, start, stop }, in seconds.
  add(segment) {
    if (!this.stream) {
      const source = new MediaSource();
      this.stream = { source, segments: [], held: new Set(), complete: false, busy: false };
      source.addEventListener("sourceopen", () => this.feed());
      this.video.src = URL.createObjectURL(source);
    }
    this.stream.segments.push(segment);
    this.feed();
  }

  finish() {
    if (this.stream) this.stream.complete = true;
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
    const { source, segments, held } = stream;
    const now = this.video.currentTime;
    const last = segments.at(-1);
    const looping = stream.complete && this.video.loop && now + AHEAD > last.stop;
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
    if (stream.complete && held.has(last) && source.readyState === "open") source.endOfStream();
    return false;
  }
}
