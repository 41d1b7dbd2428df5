/** Runs the functions that Hono has matched to a request, from the guard on. */
import type { Context, Next } from 'hono'
import { Authorship, divide, finishFetch, type Run, type Speaker, Speakers } from './kit/index.js'

/** The members of Hono's context that make up the response. */
const RESPONSE_MEMBERS = [
  'res',
  'finalized',
  'error',
  'status',
  'header',
  'newResponse',
  'body',
  'text',
  'json',
  'html',
]

/**
 * What follows `idempotent()` on one Hono request. It answers on a context of its own, since Hono drops a handler's
 * response once anybody else has given one.
 */
export class HonoChain {
  private readonly speakers = new Speakers()
  private readonly authorship: Authorship
  private readonly draft: Context
  private readonly outer: Headers
  /** Each function's end, by its depth. */
  private readonly works: Promise<void>[] = []
  private isOpen = true
  /** How many of the later functions have been called, and which of them are still running. */
  private called = 0
  private readonly unreturned = new Set<Speaker>()

  constructor(
    private readonly guarded: Run,
    private readonly c: Context,
  ) {
    this.authorship = new Authorship(guarded)
    const { headers, status } = c.newResponse(null)
    this.outer = new Headers(headers)
    this.draft = new (c.constructor as new (request: Request) => Context)(c.req.raw)
    if (status !== 200) this.draft.status(status as 200)
    for (const [name, value] of headers) this.draft.header(name, value, { append: true })
    this.markOthersAnswers()
    divide(c, this.draft, RESPONSE_MEMBERS, () => this.speakers.isWorkSpeaking)
  }

  async run(next: Next): Promise<void> {
    const { c, draft } = this
    const start = c.req.routeIndex
    const isWatched = interceptLater(c, (handler, onward) => this.call(handler, onward))
    if (!isWatched) this.repeatSettingsOnReal()
    try {
      await this.enter(next, () => {
        const isAlone = c.req.routeIndex <= start + 1 && !this.speakers.outside(() => c.finalized)
        if (!isWatched && !isAlone) this.authorship.markUncertain()
      })
    } catch (error) {
      // Hono gives only an `Error` to the error handler.
      if (!this.speakers.runningAfter(-1)) await this.guarded.fail('throw', error)
      else void this.saveLate()
      throw error
    }
    // Middleware inside the guard has answered on the real context, and did not wait for the handler.
    if (this.speakers.runningAfter(-1)) return void this.saveLate()

    const response = await this.save()
    if (c.finalized) return void response?.body?.cancel().catch(() => {})
    this.isOpen = false
    if (!response) return
    c.error = draft.error
    // Setting `res` over an earlier one would merge their headers.
    c.res = undefined
    c.res = response
  }

  /** Calls one of the functions that follow the guard. Hono has come here from `enter`, so as a new speaker. */
  private async call(handler: Handler, next: Next): Promise<unknown> {
    const speaker = Speakers.current
    if (speaker?.group !== this.speakers) return handler(this.c, next)
    const position = ++this.called
    const passOn = async (): Promise<void> => {
      // Middleware that has refused the request may have freed the key, so nothing may run after it.
      if (!this.speakers.runningAfter(-1)) return
      await this.enter(next, () => {
        // With no function left to call, the answer is the not-found handler's.
        if (this.called === position) this.authorship.answered(undefined)
      })
    }
    this.unreturned.add(speaker)
    try {
      return await handler(speaker.view(this.c), passOn)
    } finally {
      this.unreturned.delete(speaker)
    }
  }

  /** Runs the next function as a new speaker, and notes what it says. `onReturn` comes before that. */
  private enter(next: Next, onReturn: () => void): Promise<void> {
    const { draft, authorship } = this
    const speaker = this.speakers.add()
    const work = speaker.run(async () => {
      try {
        await next()
        if (speaker.hasPassedOn) return
        onReturn()
        // Middleware that `every` has joined to the guard cannot be seen, and did not wait for this function.
        if (this.unreturned.has(speaker)) authorship.markUncertain()
        if (draft.error) authorship.threw(draft.error)
        else if (draft.finalized) authorship.answered(draft.res.status)
      } catch (error) {
        if (!speaker.hasPassedOn) authorship.threw(error)
        throw error
      } finally {
        // The late answer will miss this middleware and those before it, which may remove private fields.
        if (speaker.hasPassedOn) this.guarded.storeNoResponse()
        speaker.isDone = true
      }
    })
    this.works[speaker.depth] = work
    return work
  }

  /** Undefined if the handler gave no response, which Hono reports. */
  private async save(): Promise<Response | undefined> {
    const { draft, guarded } = this
    try {
      if (draft.finalized)
        return await finishFetch(guarded, draft.res, this.authorship.authorOf(draft.res.status), this.outer)
      await guarded.fail('throw')
      return undefined
    } catch (error) {
      await guarded.fail('throw', error)
      throw error
    }
  }

  private async saveLate(): Promise<void> {
    for (let running = this.speakers.runningAfter(-1); running; running = this.speakers.runningAfter(-1)) {
      await this.works[running.depth]?.catch(() => {})
    }
    // Nobody is left to hear of a failure here, and the key is held.
    await this.save()
      .then((response) => response?.body?.cancel())
      .catch(() => {})
  }

  /** A handler that was given no view may make its response on the real context, from a pooled callback. */
  private repeatSettingsOnReal(): void {
    const draft = this.draft as unknown as Record<string, (...args: unknown[]) => void>
    const real = this.c as unknown as typeof draft
    for (const name of ['status', 'header']) {
      const [onDraft, onReal] = [draft[name], real[name]]
      draft[name] = (...args) => {
        onDraft?.(...args)
        if (!this.speakers.outside(() => this.c.finalized)) onReal?.(...args)
      }
    }
  }

  private markOthersAnswers(): void {
    const { c } = this
    const kind = Object.getPrototypeOf(c)
    const header = c.header
    const { marks } = this.guarded
    Object.defineProperty(c, 'res', {
      configurable: true,
      get: () => Reflect.get(kind, 'res', c),
      set: (response?: Response) => {
        Reflect.set(kind, 'res', response, c)
        if (response && this.isOpen) for (const name in marks) header(name, `${marks[name]}`)
      },
    })
  }
}

export type Handler = (c: Context, next: Next) => unknown

/** One function, with the method and the path that it was added for. `app.use` adds it for the method `ALL`. */
export interface Matched {
  readonly method: string
  readonly path: string
  readonly handler: Handler
}

type Interceptor = (handler: Handler, next: Next) => unknown

const interceptors = new WeakMap<Context, Interceptor>()
/** A member, so that it shows through the Proxy that Sentry puts around each function. */
const WATCHER = Symbol('unavez.watcher')

/** The running function, and the later ones. Hono 5 has no `matchedRoutes`, and Hono 4.0 has no `hono/route`. */
export function remainingOf(c: Context): Matched[] {
  const all = matchesOf(c)?.map(([[, route]]) => route) ?? c.req.matchedRoutes
  return all.slice(c.req.routeIndex).map((route) => ({ ...route, handler: unwrapped(route.handler) }))
}

/**
 * Has `intercept` call each later function of this request. Hono has no hook between the functions of a route, so each
 * is wrapped where its router keeps it, once; on any other request the wrapper only calls it. False before Hono 4.8.
 */
export function interceptLater(c: Context, intercept: Interceptor): boolean {
  const matches = matchesOf(c)
  if (!matches) return false
  interceptors.set(c, intercept)
  for (const [entry] of matches.slice(c.req.routeIndex + 1)) {
    const [handler] = entry
    if (WATCHER in handler) continue
    entry[0] = (each, next) => {
      const interceptor = interceptors.get(each)
      return interceptor ? interceptor(handler, next) : handler(each, next)
    }
    Object.assign(entry[0], { [WATCHER]: true })
  }
  return true
}

/** Undefined before Hono 4.8, which does not show this list. */
function matchesOf({ req }: Context): [[Handler, Matched]][] | undefined {
  const [matchResult] = Object.getOwnPropertySymbols(Object.getPrototypeOf(req)).map((name) => Reflect.get(req, name))
  return Array.isArray(matchResult?.[0]) ? matchResult[0] : undefined
}

/** Hono wraps each function of a mounted app that has its own error handler. */
function unwrapped(handler: Handler): Handler {
  const inner = (handler as { __COMPOSED_HANDLER?: Handler }).__COMPOSED_HANDLER
  return inner ? unwrapped(inner) : handler
}
