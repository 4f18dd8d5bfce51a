// Zooming and panning of the image on a frame's page.

import { clamp } from "./dom.js";

const MAX_SCREEN_PIXELS = 48; // the largest size of one image pixel

export class Zoom {
  /** The magnification, where 1 fits the stage, and the point in the middle as shares of the image. */
  view = [1, 0.5, 0.5];
  size = [1, 1];

  constructor(stage, onChange) {
    this.stage = stage;
    this.onChange = onChange;
    stage.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(
        Math.exp(-clamp(event.deltaY * (event.deltaMode ? 30 : 1), -200, 200) / 400),
        event,
      );
    });
    stage.addEventListener("dblclick", (event) => this.zoomBy(this.view[0] > 1 ? 0 : 3, event));
    stage.addEventListener("pointerdown", (event) => {
      if (event.target.matches("img")) stage.setPointerCapture(event.pointerId);
    });
    stage.addEventListener("pointermove", (event) => {
      if (!stage.hasPointerCapture(event.pointerId)) return;
      const [factor, x, y] = this.view;
      const [width, height] = this.size.map((side) => side * this.scale);
      this.set([factor, x - event.movementX / width, y - event.movementY / height]);
    });
    new ResizeObserver(() => stage.clientWidth && this.set(this.view)).observe(stage);
  }

  get fittingScale() {
    return Math.min(this.stage.clientWidth / this.size[0], this.stage.clientHeight / this.size[1]);
  }

  /** The screen pixels for each image pixel. */
  get scale() {
    return this.view[0] * this.fittingScale;
  }

  /** Return the image coordinates under the pointer. */
  pixelAt({ clientX, clientY }) {
    const box = this.stage.getBoundingClientRect();
    const offsets = [clientX - box.left - box.width / 2, clientY - box.top - box.height / 2];
    return offsets.map(
      (offset, axis) => this.view[axis + 1] * this.size[axis] + offset / this.scale,
    );
  }

  /** Zoom around the pointer or, without an event, around the middle. */
  zoomBy(ratio, event) {
    const [before, ...middle] = this.view;
    const factor = this.limited(before * ratio);
    const fixed = event ? this.pixelAt(event).map((at, axis) => at / this.size[axis]) : middle;
    this.set([factor, ...fixed.map((at, axis) => at + ((middle[axis] - at) * before) / factor)]);
  }

  limited(factor) {
    return clamp(factor, 1, Math.max(1, MAX_SCREEN_PIXELS / this.fittingScale));
  }

  set([factor, ...middle]) {
    const room = [this.stage.clientWidth, this.stage.clientHeight];
    const shown = this.size.map((side) => side * this.limited(factor) * this.fittingScale);
    middle = middle.map((share, axis) => {
      const margin = Math.min(room[axis] / 2 / shown[axis], 0.5);
      return clamp(share, margin, 1 - margin);
    });
    this.view = [this.limited(factor), ...middle];
    const [left, top] = middle.map((share, axis) => room[axis] / 2 - share * shown[axis]);
    Object.assign(this.stage.querySelector("img").style, {
      width: `${shown[0]}px`,
      height: `${shown[1]}px`,
      translate: `${left}px ${top}px`,
      imageRendering: this.view[0] > 1 && this.scale >= 3 ? "pixelated" : "auto",
    });
    this.onChange();
  }
}
