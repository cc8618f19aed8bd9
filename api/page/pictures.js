// A picture that the user has chosen, as a data URL.

// A chat is stored for a reload in about 5 MB, which one photograph would fill.
const LARGEST_BYTES = 400_000;
const LONGEST_SIDE = 1536;

export async function pictureOf(file) {
  // The gateway reads formats that a browser cannot, and says what is wrong with a file that is no picture.
  const bitmap = file.size > LARGEST_BYTES && (await createImageBitmap(file).catch(() => null));
  return bitmap ? shrunk(bitmap) : asDataUrl(file);
}

function shrunk(bitmap) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency.
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error(`${file.name} could not be read.`)));
    reader.readAsDataURL(file);
  });
}
