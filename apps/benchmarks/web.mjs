// The page of web.py: times each engine of job.json in turn, and returns its outputs too.

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array, uint8: Uint8Array };
const get = async (name) => (await fetch(name)).arrayBuffer();

async function mlfc(file, threads, inputs) {
  const { load } = await import(`./${file.replace(/wasm$/, "mjs")}`);
  const model = await load(file, { threads });
  const feeds = Object.fromEntries(inputs.map((x) => [x.name, x]));
  return () => model.run(feeds);
}

async function onnxruntime(file, threads, inputs) {
  const ort = await import("./ort/ort.wasm.min.mjs");
  ort.env.wasm.numThreads = threads;
  const session = await ort.InferenceSession.create(file);
  const tensors = inputs.map((x) => [x.name, new ort.Tensor(x.dtype, x.data, x.shape)]);
  return () => session.run(Object.fromEntries(tensors));
}

export default async function () {
  const { files, threads, inputs, outputs, rounds, seconds } = await (await fetch("job.json")).json();
  for (const x of inputs) x.data = new ARRAYS[x.dtype](await get(x.file));
  const engines = [];
  for (const file of files) {
    const start = performance.now();
    const run = await (file.endsWith(".onnx") ? onnxruntime : mlfc)(file, threads, inputs);
    await run();
    engines.push({ run, first_ms: performance.now() - start, ms: Infinity });
  }
  for (let round = 0; round < rounds; round++) {
    for (const engine of engines) {
      // The last engine's threads stop spinning, and the browser optimises what has run.
      await new Promise((resolve) => setTimeout(resolve, 200));
      const [times, end] = [[], performance.now() + 1000 * seconds];
      while (times.length < 3 || performance.now() < end) {
        const start = performance.now();
        engine.results = await engine.run();
        times.push(performance.now() - start);
      }
      engine.ms = Math.min(engine.ms, times.sort((a, b) => a - b)[times.length >> 1]);
    }
  }
  const listed = (results) => outputs.map((name) => Array.from(results[name].data, Number));
  return engines.map(({ first_ms, ms, results }) => ({ first_ms, ms, outputs: listed(results) }));
}
