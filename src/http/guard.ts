import type { RunDueOptions, RunDueResult } from '../engine/background/sweeper.js'
import type { HeaderOf } from '../engine/claiming/tenant-names.js'
import { Engine } from '../engine/engine.js'
import type { Listener, UnavezEvent } from '../engine/events.js'
import type { FoundKey } from '../engine/find.js'
import { infoOf, type KeyInfo } from '../engine/key-info.js'
import { Calls } from '../engine/once/calls.js'
import { type DefineOptions, Definitions } from '../engine/once/define.js'
import type { Definition } from '../engine/once/handler.js'
import { checkFunction, checkOptionNames, type Duration, toMilliseconds } from '../engine/options.js'
import { ENGINE_OPTION_NAMES, type EngineOptions, type Settings } from '../engine/settings.js'
import { findingOf } from '../engine/work/declaration.js'
import type { InTransaction, PlainOperation, TransactionOperation } from '../engine/work/operation.js'
import type { DefinedOperation } from '../engine/work/progress.js'
import type { State } from '../model/record.js'
import { stateOf } from './claim/key-state.js'
import { Observer } from './claim/observer.js'
import { Memory } from './memory/memory.js'
import {
  type Lookup,
  OWN_POLICY_NAMES,
  type OwnPolicy,
  POLICY_NAMES,
  type Policy,
  type RoutePolicy,
  resolveRoutePolicy,
  USUAL_NAMINGS,
} from './policy.js'
import { Reporter } from './report/reporter.js'
import { type Caller, REQUEST_KEY, type RequestKey, type TenantName } from './request.js'
import { packResponse, type ResponseInput, statusIn, toResponse } from './response.js'
import { Route } from './route.js'

/** Undefined, or `unknown`, is "can't tell": the key stays held, and is asked about again later. */
export type Reconcile = (key: KeyInfo) => Promise<ResponseVerdict | undefined>

type ResponseVerdict = { readonly reason?: string | undefined } & (
  | { readonly outcome: 'executed'; readonly response: ResponseInput }
  | {
      readonly outcome: 'not-executed' | 'unknown'
      readonly newId?: boolean | undefined
      readonly voided?: boolean | undefined
    }
)

export interface GuardOptions<Client = unknown> extends EngineOptions<Client>, Policy {
  /** Runs on each retry of an unknown key, and may give a response for now. It must only read; nothing is stored. */
  readonly lookup?: Lookup | undefined
  /** Settles unknown keys in the background, in one process at a time. It needs `name`. */
  readonly reconcile?: Reconcile | undefined
  /** How long a caller may take no byte of a response over 16 KiB before it is cut off. Default 30 s. */
  readonly sendTimeout?: Duration | undefined
  /**
   * The gateway has its own code for a request that gets no room.
   * @internal
   */
  readonly busyCode?: string | undefined
}

/** Whose key is asked about. */
export interface KeyQuestion {
  /** As a route's `tenant` gives it for the authenticated caller. */
  readonly tenant: TenantName
  readonly key: string
  /** The request's headers, where some of them choose an account. */
  readonly headers?: Headers | Readonly<Record<string, string | string[] | undefined>> | undefined
}

const OPTION_NAMES = [...ENGINE_OPTION_NAMES, ...POLICY_NAMES, 'lookup', 'reconcile', 'sendTimeout', 'busyCode']

/** Where an adapter leaves the operation, on the object that its framework hands to the handler. */
export const OPERATION: unique symbol = Symbol('unavez.operation')

/** `Usual` is the operation of a route whose own options do not say whether it has a transaction. */
export class Guard<Client = unknown, Usual = PlainOperation<Client>> {
  /** These are true private members, so that logging a guard shows none of its secrets. */
  readonly #options: GuardOptions<Client>
  readonly #engine: Engine<Client>
  readonly #definitions: Definitions<Client>
  readonly #memory: Memory
  readonly #observer: Observer
  readonly #reporter: Reporter

  /** @internal */
  constructor(options: GuardOptions<Client>) {
    const { lookup, reconcile } = options
    checkOptionNames('createGuard', options, OPTION_NAMES)
    checkFunction('lookup', lookup)
    checkFunction('reconcile', reconcile)
    // A wrong option should fail now, and before the engine's timers start.
    resolveRoutePolicy({}, options, undefined, true)
    const sendTimeoutMs = toMilliseconds('sendTimeout', options.sendTimeout ?? '30s')
    this.#options = options
    this.#engine = new Engine(
      {
        kind: 'http',
        usualNamings: USUAL_NAMINGS,
        statusIn,
        reconcile: reconcile && (async (record) => findingOf(await reconcile(infoOf(record)), payloadOf)),
      },
      options,
    )
    const calls = new Calls(this.#engine, undefined, this.#resolve({}).naming, USUAL_NAMINGS)
    this.#definitions = new Definitions(this.#engine, calls, options)
    this.#memory = new Memory(this.limits.bufferedBytes, sendTimeoutMs, options.busyCode)
    this.#observer = new Observer(this.#engine)
    this.#reporter = new Reporter(this.#engine.tools)
  }

  /**
   * A resumable operation that finishes with no retry, and may wait, be cancelled and run batches. A route gives it its
   * key with `handOver`.
   *
   * @example
   * const checkout = guard.define('checkout', async (cart: Cart, { step }) => step('charge', ({ id }) => cards.charge(cart, id)))
   */
  define<Input, Value>(
    name: string,
    handler: Definition<Client, Input, Value>,
    options?: DefineOptions,
  ): DefinedOperation<Input, Value> {
    return this.#definitions.define(name, handler, options)
  }

  /**
   * The operation of this request, from inside a guarded handler.
   *
   * @example
   * await provider.pay(req.body, { idempotencyKey: guard.operationOf(req).id })
   */
  operationOf(request: InTransaction): TransactionOperation<Client>
  operationOf(request: object): Usual
  operationOf(request: object): unknown {
    return operationOn(request)
  }

  /** The transaction of this request, where the types cannot tell that it has one. It throws if there is none. */
  transactionOf(request: object): Client {
    return operationOn<Client>(request).transaction
  }

  /**
   * The key and the operation id of a request that the guard has run or answered, for its log.
   *
   * @example
   * res.on('finish', () => log.info({ status: res.statusCode, ...guard.keyOf(req) }))
   */
  keyOf(request: object): RequestKey | undefined {
    return (request as { [REQUEST_KEY]?: RequestKey })[REQUEST_KEY]
  }

  /**
   * The state of a tenant's key, or undefined if it has none. Nothing runs. It rejects if the store fails or is stopped.
   *
   * @example
   * const state = await guard.stateOf({ tenant: req.partner.id, key: req.params.key, headers: req.headers })
   */
  async stateOf(question: KeyQuestion): Promise<State | undefined> {
    checkOptionNames('stateOf', question, ['tenant', 'key', 'headers'])
    const { tenant, key, headers = {} } = question
    if (typeof key !== 'string') throw new TypeError('stateOf needs the key, as a string')
    const pairs = typeof headers.entries === 'function' ? [...headers.entries()] : Object.entries(headers)
    const values = new Map(pairs.map(([name, value]) => [name.toLowerCase(), value?.toString()]))
    return this.stateFor({ tenant }, key, (name) => values.get(name))
  }

  /**
   * The key of this service that has used an operation id, a step's id or a reference, in any state. It rejects if
   * several keys have that reference.
   */
  find(id: string): Promise<FoundKey | undefined> {
    return this.#engine.find(id)
  }

  /** Resumes, reconciles and purges until nothing is due or the time is up. With `background: false`, nothing else does. */
  async runDue(options: RunDueOptions): Promise<RunDueResult> {
    const [result] = await Promise.all([this.#engine.runDue(options), this.#reporter.save()])
    return result
  }

  /** Calls `listener` with each event, until the function that this returns is called. */
  subscribe(listener: Listener): () => void {
    return this.#engine.events.subscribe(listener)
  }

  /** Answers new work with 503, and resolves when the running attempts have ended or timed out. A store that you opened stays open. */
  close(): Promise<void> {
    return this.#engine.close(() => this.saveLastWrites())
  }

  /**
   * Saves the report's counts, and the keys that observe mode has yet to record.
   * @internal
   */
  async saveLastWrites(): Promise<void> {
    await this.#observer.close()
    await this.#reporter.close()
  }

  /** @internal */
  stateFor(caller: Caller, key: string, header: HeaderOf): Promise<State | undefined> {
    return stateOf(this.#engine, this.#resolve({}), caller, key, header)
  }

  /** The limits in force, with their defaults filled in. */
  get limits(): Settings['limits'] {
    return this.#engine.limits
  }

  /** @internal */
  get engine(): Engine<Client> {
    return this.#engine
  }

  /** @internal */
  get memory(): Memory {
    return this.#memory
  }

  /** @internal */
  route(policy: OwnPolicy): Route<Client> {
    checkOptionNames('a route', policy, OWN_POLICY_NAMES)
    const shared = {
      engine: this.#engine,
      memory: this.#memory,
      reporter: this.#reporter,
      lookup: this.#options.lookup,
    }
    return new Route({ ...shared, policy: this.#resolve(policy) }, this.#observer)
  }

  #resolve(policy: Policy): RoutePolicy {
    const { service, hasTransactions } = this.#engine
    return resolveRoutePolicy(this.#options, policy, service.namespace, hasTransactions)
  }

  /** @internal */
  emit(event: UnavezEvent): void {
    this.#engine.events.emit(event)
  }
}

/**
 * One guard serves any number of routes, through the adapter for your framework.
 *
 * @example
 * const guard = createGuard({ store: await openSqlite('keys.db'), profile: 'colombia' })
 */
export function createGuard<Client>(
  options: GuardOptions<Client> & { readonly transaction: true },
): Guard<Client, TransactionOperation<Client>>
export function createGuard<Client>(options: GuardOptions<Client>): Guard<Client>
export function createGuard<Client>(options: GuardOptions<Client>): Guard<Client> {
  return new Guard(options)
}

function operationOn<Client>(request: object): TransactionOperation<Client> {
  const operation = (request as { [OPERATION]?: TransactionOperation<Client> })[OPERATION]
  if (operation) return operation
  throw new TypeError(
    'This request has no operation: its handler is not wrapped in idempotent(), or its method is a safe one',
  )
}

function payloadOf({ response }: { readonly response: ResponseInput }): Uint8Array {
  if (!response) throw new TypeError("reconcile must give the response: { outcome: 'executed', response }")
  return packResponse(toResponse(response))
}
