// Makes the calls of a test on a loaded model, and gives what each returned or threw.

export async function replay(model, calls) {
  const tensor = ({ type, bytes, shape }) => {
    const data = new globalThis[type](Uint8Array.from(bytes).buffer);
    return shape ? { data, shape } : data;
  };
  const plain = ({ data, shape }) => ({
    type: data.constructor.name,
    bytes: [...new Uint8Array(data.buffer)],
    shape,
  });
  const each = (change, values) =>
    Object.fromEntries(Object.entries(values).map(([name, x]) => [name, change(x)]));

  const answers = [];
  for (const call of calls) {
    try {
      if (call === "sleep") answers.push(await new Promise((done) => setTimeout(done, 100, null)));
      else if (call === "threads") answers.push(model.threads);
      else if (typeof call === "string") answers.push(model[call]() ?? null);
      else answers.push(each(plain, model.run(each(tensor, call))));
    } catch (error) {
      answers.push(String(error));
    }
  }
  return answers;
}
