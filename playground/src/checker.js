const PATIENCE_SECONDS = 20;

// The worker, asked one question at a time. One that fails or takes too long is replaced.
export class Checker {
  #worker;
  #current;
  #timer;
  #waiting = new Map();
  #onProgress;

  constructor(onProgress) {
    this.#onProgress = onProgress;
  }

  // Gives null if the same question is asked again before this one has begun.
  ask(question, draft, ...args) {
    return new Promise((resolve) => {
      this.#waiting.get(question)?.resolve(null);
      this.#waiting.set(question, { resolve, request: { question, draft, arguments: args } });
      this.#next();
    });
  }

  #next() {
    if (this.#current || !this.#waiting.size) return;
    const question = this.#waiting.has("check") ? "check" : this.#waiting.keys().next().value;
    this.#current = this.#waiting.get(question);
    this.#waiting.delete(question);
    this.#worker ??= this.#start();
    this.#worker.postMessage(this.#current.request);
  }

  #start() {
    const worker = new Worker("worker.js", { type: "module" });
    worker.onerror = () => this.#replace("the checker did not load; the page needs a web server");
    worker.onmessage = ({ data }) => {
      if (data.progress) this.#onProgress(data.progress);
      else if (data.answer) this.#finish(data.answer);
      else if (data.working) {
        const giveUp = () => this.#replace(`this took over ${PATIENCE_SECONDS} seconds, so it was stopped`);
        this.#timer = setTimeout(giveUp, PATIENCE_SECONDS * 1000);
      } else this.#replace(`the checker failed: ${data.failure}`);
    };
    return worker;
  }

  #replace(refusal) {
    this.#worker.terminate();
    this.#worker = null;
    this.#finish({ refusal });
  }

  #finish(answer) {
    clearTimeout(this.#timer);
    this.#onProgress("");
    this.#current?.resolve(answer);
    this.#current = null;
    this.#next();
  }
}
