import type { Operation } from '../core/engine/attempt.js'
import type { EngineOptions, Settings } from '../core/engine/context.js'
import { Engine, type Hooks } from '../core/engine/engine.js'
import type { Listener } from '../core/events.js'
import { resolveProfile } from './profiles.js'
import { type Policy, Route } from './route.js'

export interface GuardOptions<Client = unknown> extends EngineOptions<Client>, Hooks, Policy {}

/** Where an adapter leaves the operation, on the object that its framework hands to the handler. */
export const OPERATION: unique symbol = Symbol('unavez.operation')

export class Guard<Client = unknown> {
  /** @internal */
  readonly engine: Engine<Client>

  /** @internal */
  constructor(private readonly options: GuardOptions<Client>) {
    // A wrong profile should fail now, and before the engine's timers start.
    resolveProfile(options.profile ?? 'ietf')
    this.engine = new Engine('http', options)
  }

  /**
   * The run of this request, from inside a guarded handler.
   *
   * @example
   * await provider.pay(req.body, { idempotencyKey: guard.operationOf(req).id })
   */
  operationOf(request: object): Operation<Client> {
    const operation = (request as { [OPERATION]?: Operation<Client> })[OPERATION]
    if (operation) return operation
    throw new TypeError(
      'This request has no operation: its handler is not wrapped in idempotent(), or its method is a safe one',
    )
  }

  /** Calls `listener` with each event, until the function that this returns is called. */
  subscribe(listener: Listener): () => void {
    return this.engine.context.events.subscribe(listener)
  }

  /** Answers new work with 503, and resolves when the running attempts have ended or timed out. A store that you opened stays open. */
  close(): Promise<void> {
    return this.engine.close()
  }

  /** The limits in force, with their defaults filled in. */
  get limits(): Settings['limits'] {
    return this.engine.context.settings.limits
  }

  /** @internal */
  route(policy: Policy): Route<Client> {
    const set = Object.entries(policy).filter(([, value]) => value !== undefined)
    return new Route(this.engine, { ...this.options, ...Object.fromEntries(set) })
  }
}

/**
 * One guard serves any number of routes, through the adapter for your framework.
 *
 * @example
 * const guard = createGuard({ store: await openSqlite('keys.db'), profile: 'colombia' })
 */
export function createGuard<Client>(options: GuardOptions<Client>): Guard<Client> {
  return new Guard(options)
}
