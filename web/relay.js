// Plays segments on two video elements in turn. It serves where the page may not use a media source, which is so
// when ComfyUI is started with --disable-api-nodes.
export class Relay {
  constructor(player, segments) {
    Object.assign(this, { player, segments, index: 0, spare: player.makeVideo(), stalled: false });
    this.spare.autoplay = false;
    for (const video of [player.video, this.spare]) {
      Object.assign(video, { loop: false, preload: "auto", onended: () => this.advance() });
    }
    player.video.src = segments[0].url;
    this.grown();
  }

  get time() {
    return this.segments[this.index].start + this.player.video.currentTime;
  }

  grown() {
    const next = this.segments[this.index + 1];
    if (next && this.spare.getAttribute("src") !== next.url) this.spare.src = next.url;
    if (next && this.stalled) this.advance();
  }

  advance() {
    this.stalled = this.index + 1 === this.segments.length;
    if (this.stalled) return;
    this.index += 1;
    [this.player.video, this.spare] = [this.spare, this.player.video];
    this.spare.autoplay = false;
    this.spare.replaceWith(this.player.video);
    this.player.video.play().catch(() => {}); // the next segment or a pause may overtake it
    this.grown();
  }

  seek(seconds) {
    const index = this.segments.findLastIndex((segment) => segment.start <= seconds);
    this.index = index - 1;
    this.spare.src = this.segments[index].url;
    this.advance();
  }

  close() {
    this.spare.removeAttribute("src");
    this.spare.load();
    this.player.video.onended = null;
  }
}
