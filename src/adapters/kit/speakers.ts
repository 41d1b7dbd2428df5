import { AsyncLocalStorage } from 'node:async_hooks'

/** Holds a speaker, or a request's `Speakers` for code that is known to be none of them. */
const context = new AsyncLocalStorage<Speaker | Speakers>()

/** Where frameworks keep one response object inside another. */
const NESTED = new Set<PropertyKey>(['raw', 'res', 'response'])

/** Hears what speakers do through their views, before it is done. */
interface ViewListener {
  noteUse(): void
  noteCall(method: PropertyKey, args: readonly unknown[]): void
}

/**
 * Tells who is using an object that the handler shares with other code, such as Express's `res`. Each function inside
 * the guard is a speaker. One that has passed the request on does not speak for the work until the later ones are done.
 */
export class Speakers {
  /** Whether a use of a view is on the stack. That is surer than the async context, which a listener inherits. */
  isInView = false
  private readonly all: Speaker[] = []

  constructor(readonly listener?: ViewListener) {}

  /** The speaker whose code is running, of whichever request. */
  static get current(): Speaker | undefined {
    const speaker = context.getStore()
    return speaker instanceof Speaker ? speaker : undefined
  }

  /** Whether the running code speaks for the work. */
  get isWorkSpeaking(): boolean {
    const { current } = Speakers
    return current?.group === this && !current.hasPassedOn
  }

  /** Whether the running code was started by `outside`. Other code may only have lost its context. */
  get isOutside(): boolean {
    return context.getStore() === this
  }

  /** The next function in the chain. */
  add(): Speaker {
    const speaker = new Speaker(this, this.all.length)
    this.all.push(speaker)
    return speaker
  }

  /** The first speaker past this depth that is not done. */
  runningAfter(depth: number): Speaker | undefined {
    return this.all.find((speaker) => speaker.depth > depth && !speaker.isDone)
  }

  /** Runs code, and whatever it starts, as nobody inside the guard. */
  outside<Result>(action: () => Result): Result {
    return context.run(this, action)
  }
}

export class Speaker {
  isDone = false
  private readonly views = new Map<object, object>()

  constructor(
    readonly group: Speakers,
    readonly depth: number,
  ) {}

  /** Whether a later function has the request. */
  get hasPassedOn(): boolean {
    return this.group.runningAfter(this.depth) !== undefined
  }

  /** Runs code, and whatever it starts, as this speaker. */
  run<Result>(action: () => Result): Result {
    return context.run(this, action)
  }

  /**
   * A stand-in for `target`, every use of which is this speaker's. It holds where the async context does not: in a
   * callback from a connection pool, or from an emitter.
   */
  view<Target extends object>(target: Target): Target {
    const view =
      this.views.get(target) ??
      new Proxy(target, {
        get: (_target, name) => this.read(target, name),
        set: (_target, name, value) => this.enter(() => Reflect.set(target, name, value)),
      })
    this.views.set(target, view)
    return view as Target
  }

  private read(target: object, name: PropertyKey): unknown {
    const value: unknown = this.enter(() => Reflect.get(target, name))
    // A Fetch `Response` is a value, not a place to write to.
    if (NESTED.has(name) && value instanceof Object && !('bodyUsed' in value)) return this.view(value)
    if (typeof value !== 'function' || name === 'constructor' || name === 'app') return value
    return this.viewOfMethod(target, name, value)
  }

  /** A stand-in for one method of `target`, every call of which is this speaker's. */
  viewOfMethod(target: object, name: PropertyKey, method: CallableFunction): CallableFunction {
    return new Proxy(method, {
      apply: (_method, receiver, args) =>
        this.enter(() => {
          if (this.group.isWorkSpeaking) this.group.listener?.noteCall(name, args)
          const result = Reflect.apply(method, receiver, args)
          return result === target ? this.view(target) : result
        }),
    })
  }

  /** Middleware that wraps a method calls the old one through its own view, on behalf of a later speaker. */
  private enter<Result>(action: () => Result): Result {
    const { current } = Speakers
    const { group } = this
    group.listener?.noteUse()
    const wasInView = group.isInView
    group.isInView = true
    try {
      return current?.group === group && current.depth >= this.depth ? action() : this.run(action)
    } finally {
      group.isInView = wasInView
    }
  }
}
