// Runs a model that mlfc compiled to WebAssembly, in a browser or in Node.
//
//   import { load } from "./model.mjs";
//   const model = await load();
//   const { y } = model.run({ x: { data: new Float32Array(6), shape: [2, 3] } });

const FORMAT_VERSION = 1;
const beside = () => new URL(import.meta.url.replace(/\.m?js\b[^/]*$/, ".wasm"));
const IN_NODE = Boolean(globalThis.process?.versions?.node);
// The name is computed, so that bundlers leave it alone.
const builtIn = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${name}`);

const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bfloat16: Uint16Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
// Any other type takes a byte for each element.
const arrayOf = (port) => ARRAYS[port.dtype] ?? Uint8Array;
const count = (shape) => shape.reduce((a, b) => a * b, 1);

/** The inputs do not fit the model, or fail one of its checks. The model can still be used. */
export class InputError extends Error {
  name = "InputError";
}

/**
 * A model with memory and a state of its own. `source` is a URL, a Response or the file's bytes,
 * and in Node it may be a path. The default is the .wasm file of this file's name. `threads`
 * counts the caller's, and applies to a build for wasm32-wasi-threads.
 */
export async function load(source = beside(), { threads } = {}) {
  if (threads !== undefined && !(Number.isInteger(threads) && threads > 0)) {
    throw new RangeError(`threads is ${threads}; give a whole number from 1 up`);
  }
  const file = await read(source);
  const module = await compile(file);
  const [memory, asked] = [sharedMemory(module, file), []];
  const spawn = (thread, stack) => (asked.push({ module, memory, thread, stack }), 0);
  const { exports } = await WebAssembly.instantiate(module, { env: { memory }, mlfc: { spawn } });
  const describe = Object.keys(exports).find((name) => /^tvmgen_\w+_describe$/.test(name));
  if (!describe) throw new Error("mlfc did not write this module; give one that it wrote");
  exports._initialize();
  const bytes = new Uint8Array(exports.memory.buffer, exports[describe]() >>> 0);
  const description = JSON.parse(new TextDecoder().decode(bytes.slice(0, bytes.indexOf(0))));
  if (description.mlfc_library > FORMAT_VERSION) {
    throw new Error("a newer mlfc wrote this module; use the loader that was written with it");
  }
  const named = (name) => exports[describe.replace(/describe$/, name)];
  // Only a page that is cross-origin isolated may share memory with its workers.
  if (memory && globalThis.crossOriginIsolated !== false) {
    const cores = globalThis.navigator?.hardwareConcurrency ?? (await builtIn("os")).cpus().length;
    named("set_threads")(threads ?? Math.min(description.threads, cores));
  }
  const workers = await Promise.all(asked.map(startWorker));
  return new Model(exports, named, description, workers);
}

async function read(source) {
  if (typeof source === "string" || source instanceof URL) {
    const isFile = IN_NODE && !/^(https?|data|blob):/.test(source);
    source = await (isFile ? (await builtIn("fs/promises")).readFile(source) : fetch(source));
  }
  if (source?.arrayBuffer) {
    if (source.ok === false) throw new Error(`cannot fetch ${source.url}: status ${source.status}`);
    source = await source.arrayBuffer();
  }
  const { buffer = source, byteOffset, byteLength } = source;
  return new Uint8Array(buffer, byteOffset, byteLength);
}

async function compile(file) {
  try {
    return await WebAssembly.compile(file);
  } catch (cause) {
    throw new Error(
      `cannot load the model (${cause.message}). Either the file is damaged, or this engine lacks ` +
        "SIMD or relaxed SIMD; copy it again, or compile it without -mattr=+relaxed-simd",
      { cause },
    );
  }
}

/** The memory that a module for threads imports. Only the file says how many pages that needs. */
function sharedMemory(module, file) {
  if (!WebAssembly.Module.imports(module).some(({ kind }) => kind === "memory")) return undefined;
  const entry = "\x03env\x06memory\x02\x03";
  let at = String.fromCharCode(...file.subarray(0, 1 << 14)).indexOf(entry) + entry.length;
  const number = () => (file[at] & 127) + (file[at++] & 128 && 128 * number());
  return new WebAssembly.Memory({ initial: number(), maximum: number(), shared: true });
}

/** All that a worker does. It goes there as text, so it may name nothing else of this file. */
async function work({ module, memory, thread, stack }, port) {
  const imports = { env: { memory }, mlfc: { spawn: () => 1 } };
  const { exports } = await WebAssembly.instantiate(module, imports);
  exports.__stack_pointer.value = stack;
  port.postMessage("started");
  exports.mlfc_thread_main(thread);
}

async function startWorker(job) {
  if (IN_NODE) {
    const text = `import("node:worker_threads").then((x) => (${work})(x.workerData, x.parentPort))`;
    const { Worker } = await builtIn("worker_threads");
    const worker = new Worker(text, { eval: true, workerData: job });
    await (await builtIn("events")).once(worker, "message");
    worker.unref();
    return worker;
  }
  const text = `onmessage = ({ data }) => (${work})(data, self).catch((x) => reportError(x));`;
  const url = URL.createObjectURL(new Blob([text], { type: "text/javascript" }));
  const worker = new Worker(url);
  worker.postMessage(job);
  await new Promise((resolve, reject) => {
    worker.onmessage = resolve;
    worker.onerror = ({ message = "the page's policy may forbid it" }) =>
      reject(new Error(`cannot start a worker (${message}); load with { threads: 1 }`));
  }).finally(() => URL.revokeObjectURL(url));
  return worker;
}

class Model {
  #exports;
  #named;
  #description;
  #inputs;
  #inputSizes;
  #outputs;
  #outputSizes;
  #state;
  #pointers;
  #workers;

  constructor(exports, named, description, workers) {
    [this.#exports, this.#named, this.#description] = [exports, named, description];
    this.#workers = workers;
    /** How many share a run, counting the caller's. */
    this.threads = workers.length + 1;
    /** Each has a `name`, a `dtype` and its greatest `shape`. `dims` names the sizes that vary. */
    this.inputs = description.inputs;
    this.outputs = description.outputs;
    this.provenance = description.provenance;

    // All memory is taken here, in the order of the arguments of the model's function.
    const pointers = [];
    const argument = (bytes) => pointers[pointers.push(this.#allocate(bytes)) - 1];
    const tensor = (port) => argument(count(port.shape) * arrayOf(port).BYTES_PER_ELEMENT);
    const sizes = ({ length }) => (length ? argument(8 * length) : 0);
    this.#inputs = description.inputs.map(tensor);
    this.#inputSizes = sizes(description.input_sizes);
    this.#outputs = description.outputs.map(tensor);
    this.#outputSizes = sizes(description.output_sizes);
    for (const pool of description.pools ?? [{ size: description.workspace_bytes }]) {
      argument(pool.size);
    }
    if (description.states) {
      const bytes = description.states.reduce((total, state) => total + state.size, 0);
      this.#state = argument(bytes);
      this.#view(Uint8Array, this.#state, bytes).fill(0);
    }
    this.#pointers = this.#allocate(4 * pointers.length);
    this.#view(Uint32Array, this.#pointers, pointers.length).set(pointers);
    this.reset();
  }

  /**
   * Takes and gives an object with a `{ data, shape }` for each name, where `data` is a typed array.
   * An input whose shape is fixed may be just the array.
   */
  run(inputs) {
    const { input_sizes: given, output_sizes: found, faults } = this.#description;
    const names = this.inputs.map((port) => port.name);
    const keys = Object.keys(inputs ?? {});
    if (keys.length !== names.length || !names.every((name) => keys.includes(name))) {
      throw new InputError(`the inputs are ${text(keys)}; give ${text(names)}`);
    }
    const sizes = new Map();
    this.inputs.forEach((port, n) => {
      const data = checked(port, inputs[port.name], given, sizes);
      this.#view(arrayOf(port), this.#inputs[n], data.length).set(data);
    });
    const passed = given.map(({ name }) => BigInt(sizes.get(name)));
    this.#view(BigInt64Array, this.#inputSizes, given.length).set(passed);

    const status = this.#named("invoke")(this.#pointers);
    if (status) throw new InputError(faults[status] ?? `the run failed with status ${status}`);

    const results = this.#view(BigInt64Array, this.#outputSizes, found.length);
    found.forEach(({ name }, n) => sizes.set(name, Number(results[n])));
    return Object.fromEntries(
      this.outputs.map((port, n) => {
        const shape = port.shape.map((extent, axis) => sizes.get(port.dims[axis]) ?? extent);
        const data = this.#view(arrayOf(port), this.#outputs[n], count(shape)).slice();
        return [port.name, { data, shape }];
      }),
    );
  }

  /** Start again, as if just loaded: empty the caches, and give other states their first values. */
  reset() {
    for (const { tensor, offset, size, initial } of this.#description.states ?? []) {
      // A cache is emptied by the state that holds its length.
      if (tensor.dims.some(Boolean)) continue;
      const first = (initial.match(/../g) ?? []).map((pair) => parseInt(pair, 16));
      this.#view(Uint8Array, this.#state + offset, size).fill(0).set(first);
    }
  }

  /** End the workers, which would keep the model's memory for good. Later runs use one thread. */
  close() {
    if (this.threads === 1) return;
    this.#named("set_threads")((this.threads = 1));
    for (const worker of this.#workers) worker.terminate();
  }

  #allocate(bytes) {
    const { alignment } = this.#description;
    const start = this.#exports.malloc(bytes + alignment) >>> 0;
    if (!start) throw new RangeError(`no room for ${bytes} bytes; compile for smaller sizes`);
    return Math.ceil(start / alignment) * alignment;
  }

  #view(type, address, length) {
    return new type(this.#exports.memory.buffer, address, length);
  }
}

const text = JSON.stringify;

/** The input's elements. Its sizes that vary go into `sizes`. */
function checked(port, input, allowed, sizes) {
  const type = arrayOf(port);
  const refuse = (problem) => {
    throw new InputError(`the input ${text(port.name)} ${problem}`);
  };
  const { data, shape } = ArrayBuffer.isView(input) ? { data: input } : (input ?? {});
  // By name, since a frame or a worker has classes of its own.
  if (data?.[Symbol.toStringTag] !== type.name) refuse(`is ${port.dtype}; give a ${type.name}`);
  const wanted = port.shape.map((extent, axis) => port.dims[axis] ?? extent);
  const actual = Array.from(shape ?? wanted);
  if (!actual.every(Number.isInteger)) refuse(`needs a shape of integers, as in ${text(wanted)}`);
  const fits = (extent, axis) => port.dims[axis] || extent === wanted[axis];
  if (actual.length !== wanted.length || !actual.every(fits)) {
    refuse(`has the shape ${text(actual)}; give ${text(wanted)}`);
  }
  actual.forEach((extent, axis) => {
    const size = allowed.find(({ name }) => name === port.dims[axis]);
    if (!size) return;
    const problem = `has ${extent} for ${text(size.name)}`;
    if (extent < size.low || extent > size.high) {
      refuse(`${problem}, and the model takes ${size.low} to ${size.high}; compile it for more`);
    }
    if ((sizes.get(size.name) ?? extent) !== extent) {
      refuse(`${problem}, which was ${sizes.get(size.name)} before it; give it one size`);
    }
    sizes.set(size.name, extent);
  });
  if (data.length !== count(actual)) {
    refuse(`has ${data.length} elements, and its shape ${text(actual)} has ${count(actual)}`);
  }
  return data;
}
