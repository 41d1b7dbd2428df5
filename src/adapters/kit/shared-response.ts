import type { ServerResponse } from 'node:http'
import type { Run } from '../../http/run/run.js'
import { HeldResponse, type OuterHeaders } from './held-response.js'
import { divide, divideMethods } from './members.js'
import { Speakers } from './speakers.js'

type Method = (...args: unknown[]) => unknown
type Methods = Record<string, Method>

const SENDING = ['writeHead', 'flushHeaders', 'write', 'end']
/** Any answer starts with one of these, or with a status. A pipe starts by listening. */
const WRITING = [...SENDING, 'setHeader', 'appendHeader', 'removeHeader', 'getHeader', 'on']
const OTHER_METHODS = [
  ...['addTrailers', 'destroy', 'cork', 'uncork', 'getHeaders', 'getHeaderNames', 'getRawHeaderNames', 'hasHeader'],
  ...['once', 'addListener', 'prependListener', 'off', 'removeListener', 'listenerCount', 'emit'],
]
/** Only Node writes these, and it means the real response. */
const STATE = ['writableEnded', 'writableFinished', 'destroyed', 'closed', '_closed', 'socket', 'stream']
/** Only Node emits these, and it means the real response. */
const CONNECTION_EVENTS = new Set<unknown>(['close', 'finish', 'prefinish', 'drain', 'timeout', 'socket'])
/** With one of these the handler gives its whole answer, in Express or Fastify. */
export const ANSWERING = ['send', 'json', 'jsonp']

/**
 * A held response for a framework whose handler shares one `res` with all other code. Its members lead to the draft
 * for whoever speaks for the work, and to the real response for anybody else.
 */
export class SharedResponse extends HeldResponse {
  readonly speakers: Speakers = new Speakers(this)
  /** False while only the members that start an answer are divided. */
  protected isShared = false
  private handedOver = false
  private othersAnswered = false

  /** If `isLazy`, the other members are left alone until the work first uses the real response. */
  constructor(run: Run, res: ServerResponse, outer?: OuterHeaders, isLazy = false) {
    super(run, res, outer)
    this.own.front = res
    // A server that is closing drops each connection whose response is `finished`, so it must not see the draft's.
    // This comes first: redefining a member turns `res` into a hash table. Until then, V8 copies its layout for each new one.
    divide(res, this.own, ['finished'], () => this.speakers.isWorkSpeaking, never)
    // Other code sees that the handler has begun to answer, as it would with no guard, and so keeps quiet.
    const hasBegun = (): boolean => this.own.headersSent && this.phase === 'drafting' && !this.othersAnswered
    divide(res, this.own, ['headersSent'], () => this.isDraft() || hasBegun(), never)
    // Express reads the status through `req.res` for every answer, which is no reason to divide the rest.
    divide(
      res,
      this.own,
      ['statusCode'],
      () => this.isForDraft(),
      () => this.isDraft(),
    )
    this.routeMethods(WRITING)
    this.watchAnswersOn(res)
    if (!isLazy) this.share()
  }

  /** Whether somebody else's answer has gone to the caller. The handler's can then only be saved. */
  get isOvertaken(): boolean {
    return this.othersAnswered
  }

  /**
   * The handler has said its last word, and code that cannot be recognised will write the answer: an error handler, or
   * the framework. From now on everybody writes to the draft, and the authorship says what that is worth.
   */
  handOver(): void {
    this.handedOver = true
  }

  /** Gives the handler its own copy of these members of `target`, for a framework that keeps part of a response there. */
  divide(target: object, names: readonly PropertyKey[], copy: object = { ...target }): void {
    divide(target, copy, names, () => this.isDraft())
  }

  protected override onWire<Result>(action: () => Result): Result {
    return this.speakers.outside(action)
  }

  protected override isAnsweredByOthers(): boolean {
    return this.othersAnswered || this.res.headersSent
  }

  /** Divides the rest of the real response, so that the work can use all of it. */
  protected share(): void {
    if (this.isShared) return
    this.isShared = true
    const { res, own } = this
    divide(res, own, STATE, () => this.isDraft(), never)
    divide(res, own, ['statusMessage'], () => this.isDraft())
    this.routeMethods(OTHER_METHODS)
  }

  /** Code inside the guard is about to use the real response. */
  noteUse(): void {
    this.share()
  }

  private isDraft(): boolean {
    const isDraft = this.isForDraft()
    if (isDraft) this.share()
    return isDraft
  }

  private isForDraft(): boolean {
    const { own, phase } = this
    if (this.speakers.isWorkSpeaking) return true
    if (this.speakers.isOutside) return false
    // The rest of an answer over the limit may still be on its way.
    if (phase === 'over' || phase === 'passing') return this.handedOver && !own.writableEnded
    return this.handedOver || (own.writableEnded && !this.othersAnswered)
  }

  /** Notes the handler's status before any wrapper of the method can change it. */
  noteCall(method: PropertyKey, args: readonly unknown[]): void {
    this.markUncertainUnlessInView()
    if (method === 'writeHead') this.authorship.answered(Number(args[0]))
    if (method !== 'end' && !ANSWERING.includes(method as string)) return
    this.onAnswer()
    // A wrapper may finish the answer later, from a callback that has lost the context.
    if (!this.othersAnswered) this.handOver()
  }

  /** Outer code can run in the handler's async context too: in a listener to an event that the handler set off. */
  protected markUncertainUnlessInView(): void {
    if (!this.speakers.isInView && !this.authorship.isGiven && !this.own.headersSent) this.authorship.markUncertain()
  }

  /** A view hears only direct calls. This also hears a helper such as `res.ok`, which uses the real object. */
  protected watchAnswersOn(target: object): void {
    const slots: Methods = {}
    for (const name of ANSWERING) {
      const method = (target as Methods)[name]
      if (!method) continue
      const noteCall = (args: unknown[]): void => void (this.speakers.isWorkSpeaking && this.noteCall(name, args))
      const watched: Method = function (this: unknown, ...args) {
        noteCall(args)
        return method.apply(this, args)
      }
      slots[name] = watched
    }
    this.divide(target, Object.keys(slots), slots)
  }

  /** Each side has its own slot for a method, so that a wrapper inside the guard sees only the handler's answer. */
  private routeMethods(names: readonly string[]): void {
    const { res } = this
    const draft = this.own as unknown as Methods
    const routes: Methods = {}
    for (const name of names) {
      const real = (res as unknown as Methods)[name]
      if (!real) continue
      const route: Method = (...args) => {
        if (this.isDraft() && !(name === 'emit' && CONNECTION_EVENTS.has(args[0]))) {
          if (SENDING.includes(name)) this.markUncertainUnlessInView()
          const result = draft[name]?.(...args)
          return result === draft ? res : result
        }
        if (SENDING.includes(name)) this.noteOthersAnswer()
        // Node's own code, and outer middleware's listeners, must see the real response.
        return name === 'emit' || SENDING.includes(name)
          ? this.onWire(() => real.apply(res, args))
          : real.apply(res, args)
      }
      routes[name] = route
    }
    divideMethods(res, routes, () => this.isDraft())
  }

  private noteOthersAnswer(): void {
    if (this.othersAnswered || this.phase === 'over' || this.phase === 'passing') return
    this.othersAnswered = true
    // The mark was set at the start, but an error handler may have cleared every header.
    const { marks } = this.run
    if (!this.res.headersSent) for (const name in marks) this.res.setHeader(name, marks[name] ?? '')
  }
}

function never(): boolean {
  return false
}
