import { ServerResponse } from 'node:http'
import type { Run } from '../../http/run/run.js'
import { Draft } from './draft.js'
import { ANSWERING, SharedResponse } from './shared-response.js'
import type { Speaker } from './speakers.js'

type Members = Record<PropertyKey, unknown>

/**
 * A held response for a handler that is passed its `res`, as in Express and `node:http`. The handler gets the draft
 * itself, with the methods and the members of the real response. That one is shared only if the work turns to it.
 */
export class OwnResponse extends SharedResponse {
  /** The members that the app has put on the response, as both sides last had them. Undefined until the draft is given. */
  private members: Members | undefined
  /** How many members a new draft has. Those of the app come after them. */
  private readonly nodesMembers = Object.keys(this.own).length

  constructor(run: Run, res: ServerResponse) {
    super(run, res, undefined, true)
  }

  /** The `res` for the last function inside the guard. */
  responseFor(handler: Speaker): ServerResponse {
    const { res, own } = this
    // Middleware inside the guard may have wrapped methods of the real one. A draft cannot pass for HTTP/2's response.
    if (this.isShared || !(res instanceof ServerResponse)) return handler.view(res)
    this.members = {}
    for (const name of Reflect.ownKeys(res)) {
      if (name in own || !isAppsMember(res, name)) continue
      const value: unknown = Reflect.get(res, name)
      // A helper, such as `res.ok`, or a wrapper of `res.json`, may be bound to the real response.
      this.members[name] = typeof value === 'function' ? handler.viewOfMethod(res, name, value) : value
    }
    own.front = Object.assign(own, this.members)
    return Object.setPrototypeOf(own, draftPrototypeOver(Object.getPrototypeOf(res)))
  }

  /** Also called before the request leaves the guard, since later code has only the real response. */
  override noteUse(): void {
    super.noteUse()
    this.copyMembersBack()
  }

  protected override beforeSending(): void {
    this.copyMembersBack()
  }

  /** Outer code, such as a logger, may read what the handler has left on its response. */
  private copyMembersBack(): void {
    const { members } = this
    if (!members) return
    for (const name of Object.keys(this.own).slice(this.nodesMembers)) {
      const value: unknown = Reflect.get(this.own, name)
      if (value === members[name] || name in Draft.prototype) continue
      members[name] = value
      Reflect.set(this.res, name, value)
    }
  }
}

/** What dividing adds to a response is not enumerable, and is either a symbol or hides a member of its prototype. */
function isAppsMember(res: object, name: string | symbol): boolean {
  const isEnumerable = Object.prototype.propertyIsEnumerable.call(res, name)
  return isEnumerable || (typeof name === 'string' && !(name in Object.getPrototypeOf(res)))
}

const prototypes = new WeakMap<object, object>()

/** The draft's methods, over those of a framework's response. */
function draftPrototypeOver(framework: Members): object {
  const known = prototypes.get(framework)
  if (known) return known
  const prototype = Object.create(framework, Object.getOwnPropertyDescriptors(Draft.prototype))
  // The app may have replaced these with methods that change the status, or throw.
  for (const name of ANSWERING.filter((one) => one in framework)) {
    prototype[name] = function (this: Draft, ...args: unknown[]): unknown {
      this.noteAnswer()
      return Reflect.apply(framework[name] as CallableFunction, this, args)
    }
  }
  prototypes.set(framework, prototype)
  return prototype
}
