import { canonicalValue, fingerprintOf } from '../../fingerprint/canonical.js'
import { hasSameFields, type Ignored } from '../../fingerprint/ignored.js'
import { current } from '../../model/claims.js'
import type { Result } from '../../model/effects.js'
import { type Definition, type KeyRecord, mayBeLookedUp, type Snapshot } from '../../model/record.js'
import { ignoredUnder } from '../../upgrade/fingerprints.js'
import type { Decision } from '../claiming/decider.js'
import type { AliasesUnder, WorkRequest } from '../claiming/request.js'
import { otherServiceAdvice } from '../claiming/service.js'
import { aliasesOf, givenTenant, namingOf, storedTenant } from '../claiming/tenant-names.js'
import type { Engine } from '../engine.js'
import { infoOf, type KeyInfo } from '../key-info.js'
import { type LabelsInput, toLabels } from '../options.js'
import type { Conclusion } from '../running/attempt.js'
import { isStorableName, UnreadableRecordError } from '../storage/store.js'
import type { TransactionOperation } from '../work/operation.js'
import type { ResolvedPolicy } from '../work/policy.js'
import { StepError, unstorable } from '../work/steps.js'
import { decodeValue, encodeValue, type Stored } from '../work/values.js'
import type { Work } from '../work/work.js'
import { OnceError, refusalFor } from './errors.js'

export type Lookup = (key: KeyInfo) => Promise<{ readonly value: unknown } | undefined>
export type OnceWork<Given, Value> = (operation: Given) => Value | Promise<Value>

interface Call {
  readonly tenant: unknown
  readonly key: unknown
  readonly input: unknown
  /** The defined operation that is called, if it is one. */
  readonly definition?: string
  readonly labels: LabelsInput | undefined
  readonly wait: boolean
  readonly policy: ResolvedPolicy
}

/** A run that has ended. */
export interface Ran {
  readonly work: Work
  readonly result: { readonly value: unknown } | { readonly error: unknown }
  readonly payload: Uint8Array | undefined
  /** It saw a cancel, so its result does not count. */
  readonly isCalledOff: boolean
  readonly conclusion: Conclusion
}

const NO_HEADERS = (): undefined => undefined

/** The flow of a call outside HTTP, for `once` and for defined operations. */
export class Calls<Client> {
  constructor(
    private readonly engine: Engine<Client>,
    private readonly lookup: Lookup | undefined,
    private readonly naming = namingOf(engine.service.namespace, []),
    /** The namings that the service looks under, though no note lists them. */
    private readonly usualNamings: readonly string[] = [''],
  ) {}

  /** Throws if the call cannot be keyed or compared. An item has the tenant of its `batch`. */
  requestFor(call: Call, batch?: KeyRecord): WorkRequest {
    const { engine } = this
    const { key, input, definition, labels, wait, policy } = call
    const given = call.tenant
    const naming = batch?.rules?.naming ?? this.naming
    const tenant =
      batch?.tenant ?? (typeof given === 'string' && given ? storedTenant(given, naming, NO_HEADERS) : undefined)
    if (tenant === undefined)
      throw new TypeError(`${definition ?? 'once'} needs a tenant: pass { tenant }, a string of 1 to 255 characters`)
    if (typeof key !== 'string' || !isStorableName(key)) {
      throw new TypeError(`${definition ?? 'once'} needs a key: a string of 1 to 255 characters`)
    }
    const kind = definition === undefined ? 'once' : `once ${definition}`
    const fingerprint = (ignored: Ignored): string =>
      fingerprintOf(`${kind}\n${canonicalValue(input, engine.limits.jsonDepth, ignored)}`)
    return {
      tenant,
      key,
      fingerprint: fingerprint(policy.ignored),
      rules: { naming, ignore: policy.ignore },
      fingerprintsUnder(rules) {
        try {
          return hasSameFields(rules, policy.ignore) ? [] : ignoredUnder(rules, policy.ignore).map(fingerprint)
        } catch {
          // Under the stored rules this input cannot be hashed. The stored input could be, so the two differ.
          return []
        }
      },
      aliasesUnder: batch ? this.aliasesOf(batch) : this.aliasesFor(`${given}`, naming),
      labels: toLabels(labels),
      route: definition ?? engine.service.name,
      wait,
      terms: policy.terms,
    }
  }

  /** Where else a stored key may be, for a run in the background, which has no call to say so. */
  aliasesOf({ tenant, rules }: KeyRecord): AliasesUnder {
    const naming = rules?.naming ?? ''
    const given = givenTenant(tenant, naming)
    // The account headers of a route's key are not stored, and its route has looked under their aliases.
    return storedTenant(given, naming, NO_HEADERS) === tenant ? this.aliasesFor(given, naming) : () => []
  }

  private aliasesFor(tenant: string, naming: string): AliasesUnder {
    return (namings) => aliasesOf([tenant], naming, [...this.usualNamings, ...namings], NO_HEADERS)
  }

  /** The request that a stored key was claimed for. */
  requestOf(record: KeyRecord, route: string, { terms }: ResolvedPolicy): WorkRequest {
    const { tenant, key, fingerprint, rules, labels } = record
    return { tenant, key, fingerprint, rules, aliasesUnder: this.aliasesOf(record), labels, route, wait: false, terms }
  }

  /** A key of its own for a request that runs unguarded. */
  unkeyed(claimed: KeyRecord): KeyRecord {
    const { operationId } = claimed
    const rules = { naming: this.naming, ignore: [] }
    return {
      ...claimed,
      tenant: claimed.tenant || 'anonymous',
      key: operationId,
      fingerprint: fingerprintOf(operationId),
      rules,
    }
  }

  /** The request's key, under whichever of its tenant's names has it. Rejects if the store fails. */
  async read(request: WorkRequest): Promise<Snapshot> {
    const { service, namings, tools } = this.engine
    const isTaken = (record: KeyRecord | undefined): record is KeyRecord =>
      record !== undefined && record.state !== 'released'
    const own = await tools.records.read(request)
    if (isTaken(current(own))) return own
    const aliases = request.aliasesUnder?.((await namings.at(own.fence)).namings) ?? []
    let free: Snapshot = own
    for (const { tenant, naming } of aliases) {
      const seen = await tools.records.read({ tenant, key: request.key })
      const record = current(seen)
      if (!record || service.disowns(record) || (record.rules && record.rules.naming !== naming)) continue
      if (isTaken(record)) return seen
      if (!current(free)) free = seen
    }
    return free
  }

  /** Runs the work, and saves how it ended. `callOff` gives another ending, if the key is cancelled. */
  async run(
    work: Work<Client>,
    perform: OnceWork<TransactionOperation<Client>, unknown>,
    callOff?: (failure: { readonly error: unknown } | undefined) => Promise<Result | undefined>,
  ): Promise<Ran> {
    const { attempt } = work
    let result: Ran['result']
    try {
      result = { value: await perform(work.operation) }
    } catch (error) {
      result = { error }
    }
    const calledOff =
      callOff && (await callOff('error' in result && !(result.error instanceof StepError) ? result : undefined))
    const payload = 'value' in result && !calledOff ? this.payloadOf(result.value, attempt.claimed) : undefined
    const conclusion = await attempt.finish(
      calledOff ??
        ('value' in result
          ? (work.declaredEnding(payload) ?? { outcome: 'executed', payload })
          : work.endingOfFailure('throw', result.error)),
    )
    return { work, result, payload, isCalledOff: calledOff !== undefined, conclusion }
  }

  /** The run's value as every later call will get it, or else why it has none. */
  valueOf<Value>({ work, result, payload, isCalledOff, conclusion }: Ran): Stored<Value> {
    const { steps, claimed } = work.attempt
    const refusal = refusalFor(conclusion)
    const isItsOwn = !isCalledOff && refusal !== 'waiting' && refusal !== 'cancelled'
    // The work's own error says more than ours would, and a queue retries on either.
    if (isItsOwn && 'error' in result && !(result.error instanceof StepError)) throw result.error
    if (isItsOwn && 'value' in result && !conclusion.withheld && !(steps && conclusion.held)) {
      return payload ? decodeValue(payload) : (result.value as Stored<Value>)
    }
    throw new OnceError(refusal, claimed.key, {
      message: refusal === 'cancelled' ? cancelledMessage(conclusion.saved) : steps?.halt?.message,
      paused: conclusion.held === 'paused',
      maySettle: conclusion.withheld !== 'unsettled' && work.maySettle,
      cause: 'error' in result ? result.error : undefined,
    })
  }

  /** The value of a key whose work this call may not run, or else its refusal. */
  async answer<Value>(request: WorkRequest, decision: Exclude<Decision, { kind: 'run' }>): Promise<Stored<Value>> {
    const { tenant, key, route } = request
    const found = await this.valueOrRefusal(request, decision)
    const answer = found instanceof OnceError ? found.code : 'replayed'
    this.engine.events.emit({ type: 'answered', route, answer, id: { tenant, key } })
    if (found instanceof OnceError) throw found
    return decodeValue(found)
  }

  private async valueOrRefusal(
    { key, defined }: WorkRequest,
    { kind, record }: Exclude<Decision, { kind: 'run' }>,
  ): Promise<Uint8Array | OnceError> {
    const { engine, lookup } = this
    // Two consumers of one event seldom pass the same input, and "reused" would send their developer the wrong way.
    if (record && !engine.service.owns(record)) {
      const message = otherServiceAdvice(record, engine.service.name)
      engine.events.fault('service', message, record)
      return new OnceError('other-service', key, { message })
    }
    if (kind === 'completed' && record.payload) {
      try {
        return (await engine.payloads.locate(record, record.payload).load()) ?? new OnceError(kind, key)
      } catch (error) {
        // The work is done, so this must not read as a store's refusal to start it.
        return new OnceError(error instanceof UnreadableRecordError ? 'unreadable' : 'running', key, { cause: error })
      }
    }
    if (kind === 'too-many-waiters') {
      const message = `The key is running, and this tenant has its share of limits.waiters, ${engine.limits.waiters}`
      return new OnceError('running', key, { message })
    }
    if (kind === 'unknown') {
      const isWhole = record.attempt !== undefined && mayBeLookedUp(record.attempt.terms)
      const ask = async (): Promise<Uint8Array | undefined> => {
        const found = await lookup?.(infoOf(record))
        return found && encodeValue(found.value)
      }
      const maySettle = isWhole && engine.hasReconciler
      return (isWhole && lookup && (await engine.lookUp(record, ask))) || new OnceError(kind, key, { maySettle })
    }
    if (kind === 'cancelled') return new OnceError(kind, key, { message: cancelledMessage(record) })
    if (kind === 'handed-over' || kind === 'duplicate') return new OnceError('different-request', key)
    if (kind === 'other-version') {
      const { name, version } = record.definition as Definition
      const message = `This key began under version ${version} of "${name}", which this process does not define. It waits for one that does`
      engine.events.fault('steps', message, record)
      return new OnceError('unfinished', key, { message, paused: true })
    }
    if (kind === 'paused') {
      engine.events.fault('steps', 'This key has finished steps, and its call is no longer resumable', record)
      return new OnceError('steps-changed', key, { paused: true })
    }
    // The input may have been stored all the same, and then the operation runs in the background.
    const message =
      kind === 'unavailable' && defined ? 'The store is unavailable: try again with the same key' : undefined
    return new OnceError(kind === 'other-credential' ? 'unknown' : kind, key, { message })
  }

  /** Undefined for a value that cannot be stored. Its effect stands, so the key completes without it. */
  private payloadOf(value: unknown, record: KeyRecord): Uint8Array | undefined {
    const { events, limits } = this.engine
    let problem = `It is larger than limits.responseBytes, ${limits.responseBytes}`
    try {
      const payload = encodeValue(value)
      if (payload.length - 1 <= limits.responseBytes) return payload
    } catch (error) {
      problem = unstorable(error)
    }
    events.fault(
      'value',
      `The work's value is not stored, so later calls get an error with done: true. ${problem}.`,
      record,
    )
    return undefined
  }
}

function cancelledMessage(record: KeyRecord | undefined): string | undefined {
  return record?.cancel && `This key was cancelled, and nothing runs under it again: ${record.cancel.reason}`
}
