// The before/after comparison. The view is stored relative to the photo, so it survives any change of the images.

const MAX_PIXEL_SCALE = 16;
const frame = document.getElementById("frame");
const divider = document.getElementById("divider");
const images = [document.getElementById("before"), document.getElementById("after")];

let size = {width: 1, height: 1}; // of the photo, whatever the resolution of its preview
let zoom = 1; // 1 fits the photo in the frame
let center = {x: 0.5, y: 0.5}; // the point in the middle of the frame, as fractions of the photo
let fitScale = 1; // at the last layout
let split = 0.5; // a fraction of the frame's width

const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
const getFitScale = () => Math.min(frame.clientWidth / size.width, frame.clientHeight / size.height);
// The zoom at which one pixel of the photo is one pixel of the screen.
const getActualZoom = () => 1 / (getFitScale() * devicePixelRatio);

function clampCenter(position, photoLength, frameLength) {
  const margin = Math.min(frameLength / photoLength / 2, 0.5);
  return clamp(position, margin, 1 - margin);
}

function updateLayout() {
  if (!getFitScale()) return;
  fitScale = getFitScale();
  const width = size.width * fitScale * zoom;
  const height = size.height * fitScale * zoom;
  center = {x: clampCenter(center.x, width, frame.clientWidth), y: clampCenter(center.y, height, frame.clientHeight)};
  for (const {style} of images) {
    style.width = `${width}px`;
    style.height = `${height}px`;
    style.left = `${frame.clientWidth / 2 - center.x * width}px`;
    style.top = `${frame.clientHeight / 2 - center.y * height}px`;
  }
  frame.classList.toggle("zoomed", zoom > 1);
  frame.style.setProperty("--split", `${100 * split}%`);
  divider.ariaValueNow = Math.round(100 * split);
  document.getElementById("zoom").value = `${Math.round((100 * zoom) / getActualZoom())}%`;
}

// The point that is (offsetX, offsetY) pixels from the middle of the frame does not move.
function setZoom(value, offsetX = 0, offsetY = 0) {
  const newZoom = clamp(value, Math.min(getActualZoom(), 1), Math.max(MAX_PIXEL_SCALE * getActualZoom(), 4));
  const shift = (1 / zoom - 1 / newZoom) / getFitScale();
  center = {x: center.x + (offsetX * shift) / size.width, y: center.y + (offsetY * shift) / size.height};
  zoom = newZoom;
  updateLayout();
}

function setSplit(value) {
  split = clamp(value, 0, 1);
  updateLayout();
}

// `urls` has the object URLs of both images, or none. The viewer revokes each when it is replaced.
export function showImages(urls, [height, width] = [size.height, size.width]) {
  images.forEach((image, index) => {
    image.hidden = !urls[index];
    if (image.src === urls[index]) return;
    URL.revokeObjectURL(image.src);
    if (urls[index]) image.src = urls[index];
  });
  if (width !== size.width || height !== size.height) zoom = Math.max(zoom, 1);
  size = {width, height};
  updateLayout();
}

frame.addEventListener("wheel", (event) => {
  const canPageScroll = document.documentElement.scrollHeight > innerHeight;
  if (canPageScroll && !event.ctrlKey) return; // a touchpad's pinch sets ctrlKey
  event.preventDefault();
  const {x, y, width, height} = frame.getBoundingClientRect();
  const factor = 2 ** clamp(-event.deltaY / (event.ctrlKey ? 100 : 300), -0.5, 0.5);
  setZoom(zoom * factor, event.clientX - x - width / 2, event.clientY - y - height / 2);
}, {passive: false});

frame.addEventListener("pointerdown", (start) => {
  if (!start.isPrimary || start.button) return;
  const startCenter = center;
  frame.setPointerCapture(start.pointerId);
  frame.onlostpointercapture = () => (frame.onpointermove = null);
  frame.onpointermove = (event) => {
    if (!event.isPrimary) return;
    if (start.target === divider) return setSplit((event.clientX - frame.getBoundingClientRect().x) / frame.clientWidth);
    const {width, height} = images[1].getBoundingClientRect();
    if (!width) return;
    center = {
      x: startCenter.x - (event.clientX - start.clientX) / width,
      y: startCenter.y - (event.clientY - start.clientY) / height,
    };
    updateLayout();
  };
});

divider.addEventListener("keydown", (event) => setSplit(split + ({ArrowLeft: -0.05, ArrowRight: 0.05}[event.key] ?? 0)));
document.getElementById("zoom-in").addEventListener("click", () => setZoom(zoom * 1.5));
document.getElementById("zoom-out").addEventListener("click", () => setZoom(zoom / 1.5));
document.getElementById("zoom-fit").addEventListener("click", () => setZoom(1));
document.getElementById("zoom-actual").addEventListener("click", () => setZoom(getActualZoom()));
// A new message resizes the frame, which must not change the scale that the user has chosen.
new ResizeObserver(() => {
  if (!getFitScale()) return;
  if (zoom !== 1) zoom *= fitScale / getFitScale();
  updateLayout();
}).observe(frame);
