// Plays a changing list of MP4 segments as one video, holding only those near the playhead.
import { element } from "./dom.js";
import { Relay } from "./relay.js";

const BEHIND = 10; // seconds
const AHEAD = 20;
const DECODED_AHEAD = 1;
const ROUNDING = 1e-5; // less than a sample of sound, so that no packet of the segment before is removed
const RETRY_MILLISECONDS = 3000;

function mediaType(bytes) {
  const header = new TextDecoder("latin1").decode(bytes.subarray(0, 4096)).split("moof")[0];
  const at = header.indexOf("avcC") + 5;
  const profile = [...bytes.subarray(at, at + 3)].map((byte) => byte.toString(16).padStart(2, "0"));
  return `video/mp4; codecs="avc1.${profile.join("")}${header.includes("mp4a") ? ", mp4a.40.2" : ""}"`;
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
  // `onTime` is also called when the sound is turned on or off.
  constructor(onError, onTime = () => {}) {
    Object.assign(this, { onError, onTime, looping: true, segments: [] });
    this.video = this.makeVideo();
  }

  makeVideo() {
    const video = element("video", { controls: true, muted: true, autoplay: true, playsInline: true });
    for (const event of ["timeupdate", "seeking", "waiting", "volumechange"]) {
      video.addEventListener(event, () => {
        this.onTime();
        this.feed();
      });
    }
    return video;
  }

  get time() {
    return this.relay?.time ?? this.video.currentTime;
  }

  set loop(on) {
    this.looping = on;
    this.video.loop = on && !this.relay;
    this.relay?.changed();
  }

  clear() {
    if (this.video.src.startsWith("blob:")) URL.revokeObjectURL(this.video.src);
    this.relay?.close();
    Object.assign(this, { stream: null, relay: null, opening: null, segments: [], file: null, playsFile: false });
    Object.assign(this.video, { autoplay: true, loop: this.looping });
    this.video.removeAttribute("src");
    this.video.load();
  }

  playFile(url, from = 0) {
    this.clear();
    Object.assign(this, { file: url, playsFile: true });
    Object.assign(this.video, { src: url, currentTime: from });
  }

  // A segment is { url, start, stop }, in seconds. `file` is the whole video, once there is one.
  play(segments, file) {
    if (this.playsFile && file === this.file) return;
    if (file && !this.stream) return this.playFile(file, this.time);
    if (this.playsFile || (this.opening && !segments.length)) this.clear();
    Object.assign(this, { segments, file });
    if (segments.length && !this.opening) this.open();
    this.relay?.changed();
    this.feed();
  }

  async open() {
    const opening = (this.opening = Symbol());
    const allowed = await mayUseMediaSource;
    if (opening !== this.opening) return;
    if (allowed) this.openStream();
    else this.relay = new Relay(this);
  }

  openStream() {
    const source = new MediaSource();
    this.stream = { source, held: new Map(), busy: false };
    source.addEventListener("sourceopen", () => this.feed());
    this.video.src = URL.createObjectURL(source);
  }

  seek(seconds) {
    if (this.relay) this.relay.seek(seconds);
    else this.video.currentTime = seconds;
  }

  async feed() {
    const stream = this.stream;
    if (!stream || stream.busy || stream.source.readyState === "closed") return;
    stream.busy = true;
    try {
      while (stream === this.stream && (await this.step(stream)));
      stream.busy = false;
    } catch (error) {
      if (stream !== this.stream) return;
      if (this.file) return this.playFile(this.file, this.time);
      this.onError(error);
      setTimeout(() => stream === this.stream && this.clear(), RETRY_MILLISECONDS); // the next `play` starts afresh
    }
  }

  // Makes one change to the buffer, and says whether there was one to make. `held` has its segments by their start.
  async step(stream) {
    const { source, held } = stream;
    const { segments, video } = this;
    const now = video.currentTime;
    const last = segments.at(-1);
    const looping = video.loop && now + AHEAD > last.stop;
    const near = ({ start, stop }) => stop > now - BEHIND && start < now + AHEAD;
    const wanted = (segment) => near(segment) || (looping && segment.start === segments[0].start);
    const remove = ({ start, stop }) => updated(stream.buffer, () => stream.buffer.remove(Math.max(0, start - ROUNDING), stop - ROUNDING));
    const stale = [...held.values()].find((segment) => !wanted(segment));
    if (stale) {
      held.delete(stale.start);
      await remove(stale);
      return true;
    }
    if (source.readyState === "open" && !(source.duration >= last.stop - 1e-3)) source.duration = last.stop;
    const missing = segments.filter((segment) => wanted(segment) && held.get(segment.start)?.url !== segment.url);
    const next = missing.find((segment) => segment.stop > now) ?? missing[0];
    if (next) {
      const response = await fetch(next.url);
      if (!response.ok) throw new Error(`a segment is gone (${response.status})`);
      const bytes = new Uint8Array(await response.arrayBuffer());
      const [ranOut, replaces] = [video.ended, held.has(next.start)];
      stream.buffer ??= source.addSourceBuffer(mediaType(bytes));
      if (replaces) await remove(next);
      stream.buffer.timestampOffset = next.start;
      await updated(stream.buffer, () => stream.buffer.appendBuffer(bytes));
      held.set(next.start, next);
      // Without a seek, the decoder would go on with the frames that were replaced, or skip to the next key frame.
      const time = video.currentTime;
      if (replaces && !ranOut && time >= next.start - DECODED_AHEAD && time < next.stop) video.currentTime = time;
      if (ranOut && !replaces && next.stop > time) {
        video.currentTime = time;
        video.play().catch(() => {}); // a pause may overtake it
      }
      return true;
    }
    // Only an ended stream loops, and a later segment opens it again. Ending cuts it at what is buffered.
    if (held.has(last.start) && source.readyState === "open") source.endOfStream();
    return false;
  }
}
