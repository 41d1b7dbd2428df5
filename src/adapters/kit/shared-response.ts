import type { ServerResponse } from 'node:http'
import type { Run } from '../../http/run/run.js'
import { HeldResponse, type OuterHeaders } from './held-response.js'
import { divide, divideMethods } from './members.js'
import { Speakers } from './speakers.js'

type Method = (...args: unknown[]) => unknown
type Methods = Record<string, Method>

const SENDING = ['writeHead', 'flushHeaders', 'write', 'end']
const METHODS = [
  ...SENDING,
  ...['setHeader', 'appendHeader', 'removeHeader', 'addTrailers', 'destroy', 'cork', 'uncork'],
  ...['getHeader', 'getHeaders', 'getHeaderNames', 'getRawHeaderNames', 'hasHeader'],
  ...['on', 'once', 'addListener', 'prependListener', 'off', 'removeListener', 'listenerCount', 'emit'],
]
/** Only Node writes these, and it means the real response. */
const STATE = ['writableEnded', 'writableFinished', 'destroyed', 'closed', '_closed', 'socket', 'stream']
/** Only Node emits these, and it means the real response. */
const CONNECTION_EVENTS = new Set<unknown>(['close', 'finish', 'prefinish', 'drain', 'timeout', 'socket'])
/** With one of these the handler gives its whole answer, in Node, Express or Fastify. */
const ANSWERING = new Set<PropertyKey>(['end', 'send', 'json', 'jsonp'])

/**
 * A held response for a framework whose handler shares one `res` with all other code. Its members lead to the draft
 * for whoever speaks for the work, and to the real response for anybody else.
 */
export class SharedResponse extends HeldResponse {
  readonly speakers = new Speakers((method, args) => this.noteCall(method, args))
  private handedOver = false
  private othersAnswered = false

  constructor(run: Run, res: ServerResponse, outer?: OuterHeaders) {
    super(run, res, outer)
    this.own.front = res
    // Redefining a member turns `res` into a hash table. Until then, V8 copies its whole layout for each new member.
    this.divideState()
    this.routeMethods()
    this.watchAnswersOn(res)
    divide(res, this.own, ['statusCode', 'statusMessage'], () => this.isDraft())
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

  private isDraft(): boolean {
    const { own, phase } = this
    if (this.speakers.isWorkSpeaking) return true
    if (this.speakers.isOutside) return false
    // The rest of an answer over the limit may still be on its way.
    if (phase === 'over' || phase === 'passing') return this.handedOver && !own.writableEnded
    return this.handedOver || (own.writableEnded && !this.othersAnswered)
  }

  /** Notes the handler's status before any wrapper of the method can change it. */
  protected noteCall(method: PropertyKey, args: readonly unknown[]): void {
    this.markUncertainUnlessInView()
    if (method === 'writeHead') this.authorship.answered(Number(args[0]))
    if (!ANSWERING.has(method)) return
    this.authorship.answered(this.own.headStatus ?? this.own.statusCode)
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
    for (const name of ['send', 'json', 'jsonp']) {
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
  private routeMethods(): void {
    const { res } = this
    const draft = this.own as unknown as Methods
    const routes: Methods = {}
    for (const name of METHODS) {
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

  private divideState(): void {
    const { res, own } = this
    const never = (): boolean => false
    divide(res, own, STATE, () => this.isDraft(), never)
    // Other code sees that the handler has begun to answer, as it would with no guard, and so keeps quiet.
    const hasBegun = (): boolean => own.headersSent && this.phase === 'drafting' && !this.othersAnswered
    divide(res, own, ['headersSent'], () => this.isDraft() || hasBegun(), never)
    // A server that is closing drops each connection whose response is `finished`, so it must not see the draft's.
    divide(res, own, ['finished'], () => this.speakers.isWorkSpeaking, never)
  }

  private noteOthersAnswer(): void {
    if (this.othersAnswered || this.phase === 'over' || this.phase === 'passing') return
    this.othersAnswered = true
    // The mark was set at the start, but an error handler may have cleared every header.
    const { marks } = this.run
    if (!this.res.headersSent) for (const name in marks) this.res.setHeader(name, marks[name] ?? '')
  }
}
