// Pictures, drawn from a prompt or from another picture.

import { byId, element, valuesOf } from "./dom.js";
import { pictureOf } from "./pictures.js";
import { studio } from "./studio.js";

const [pane, source, gallery] = ["draw-pane", "source-picture", "gallery"].map(byId);

async function requestFor(model) {
  const json = { n: 1, ...valuesOf(pane), model, stream: true, progress: true, partial_images: 2 };
  if (!source.files.length) return { path: "v1/images/generations", json };
  return { path: "v1/images/edits", json: { ...json, images: [{ image_url: await pictureOf(source.files[0]) }] } };
}

function begin({ n, prompt }) {
  gallery.replaceChildren();
  return (event, report) => {
    const { type, image_index: index, step, steps } = event;
    if (type.endsWith(".progress")) {
      report(`${n > 1 ? `Picture ${index + 1} of ${n}, step` : "Step"} ${step} of ${steps}`, (index + step / steps) / n);
      return false;
    }
    const isFinished = type.endsWith(".completed");
    const figure = figureOf(event, prompt, isFinished);
    if (gallery.children[index]) gallery.children[index].replaceWith(figure);
    else gallery.append(figure);
    figure.scrollIntoView({ block: "nearest" });
    return isFinished && index === n - 1;
  };
}

function figureOf({ b64_json: file, seed, size }, prompt, isFinished) {
  const [width, height] = size.split("x");
  const picture = Object.assign(new Image(width, height), { src: `data:image/png;base64,${file}`, alt: prompt });
  if (!isFinished) return element("figure", "", picture, element("figcaption", "", "Preview"));
  const save = Object.assign(element("a", "", "Save"), { href: picture.src, download: `picture-${seed}.png` });
  return element("figure", "", picture, element("figcaption", "", `${size} · seed ${seed} · `, save));
}

studio(pane, "draw", { requestFor, begin });
