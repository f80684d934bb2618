"""The shipped workflows."""

from scripts.workflows import films, pooled, streamed, with_sound

WORKFLOWS = (
    streamed.toy_demo,
    streamed.wan21_one_minute,
    streamed.wan22_i2v_five_seconds,
    streamed.wan22_i2v_one_minute,
    streamed.wan22_5b,
    streamed.prompt_timeline,
    streamed.video_to_video,
    streamed.infinite_talk,
    streamed.ltx_video_long,
    with_sound.ltx2_one_minute,
    with_sound.minimax_h3_one_minute,
    with_sound.minimax_h3_from_image,
    with_sound.minimax_h3_references,
    with_sound.ltx2_from_image,
    films.toy_film,
    films.wan22_film,
    films.minimax_h3_film,
    pooled.hunyuan_video,
    pooled.hunyuan_video_15,
    pooled.ltx2_with_audio,
    pooled.minimax_h3,
)
