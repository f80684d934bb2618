// Plays segments on two video elements in turn. It serves where the page may not use a media source, which is so
// when ComfyUI is started with --disable-api-nodes.
export class Relay {
  constructor(player) {
    Object.assign(this, { player, index: 0, spare: player.makeVideo(), stalled: false });
    this.spare.autoplay = false;
    for (const video of [player.video, this.spare]) {
      Object.assign(video, { loop: false, preload: "auto", onended: () => this.advance() });
    }
    player.video.src = player.segments[0].url;
    this.changed();
  }

  get time() {
    return this.player.segments[this.index].start + this.player.video.currentTime;
  }

  get next() {
    const { segments, looping } = this.player;
    return this.index + 1 < segments.length ? this.index + 1 : looping ? 0 : null;
  }

  changed() {
    const { segments, video } = this.player;
    const { url } = segments[this.index];
    if (video.getAttribute("src") !== url && !this.stalled) {
      const autoplay = !video.paused || (video.autoplay && !video.played.length);
      Object.assign(video, { autoplay, src: url, currentTime: video.currentTime });
    }
    if (this.next === null) return;
    this.load(this.next);
    if (this.stalled) this.advance();
  }

  load(index) {
    const { url } = this.player.segments[index];
    if (this.spare.getAttribute("src") !== url) this.spare.src = url;
  }

  advance(index = this.next) {
    this.stalled = index === null;
    if (this.stalled) return;
    this.load(index);
    this.index = index;
    [this.player.video, this.spare] = [this.spare, this.player.video];
    this.spare.autoplay = false;
    Object.assign(this.player.video, { muted: this.spare.muted, volume: this.spare.volume });
    this.spare.replaceWith(this.player.video);
    this.spare.pause();
    this.player.video.currentTime = 0;
    this.player.video.play().catch(() => {}); // the next segment or a pause may overtake it
    this.changed();
  }

  seek(seconds) {
    this.advance(this.player.segments.findLastIndex((segment) => segment.start <= seconds));
  }

  close() {
    this.spare.removeAttribute("src");
    this.spare.load();
    this.player.video.onended = null;
  }
}
