import type { HeaderOf } from '../engine/claiming/tenant-names.js'
import type { Engine } from '../engine/engine.js'
import type { Finding } from '../engine/events.js'
import { isStorableName, type KeyId } from '../engine/storage/store.js'
import { type Refusal, renderRefusal } from './answer/refusals.js'
import { type Hosts, hostsOf } from './claim/redirects.js'
import type { ResponseCopy } from './memory/collector.js'
import { type Memory, Room } from './memory/memory.js'
import type { Lookup, Mode, RoutePolicy } from './policy.js'
import { type Reporter, reportedRoute } from './report/reporter.js'
import type { CountName, Subject } from './report/sheet.js'
import { type Caller, type GuardedRequest, tenantNameOf } from './request.js'
import type { StoredResponse } from './response.js'

/** What all requests to one route share. */
export interface RouteParts<Client = unknown> {
  readonly engine: Engine<Client>
  readonly memory: Memory
  readonly reporter: Reporter
  readonly lookup: Lookup | undefined
  readonly policy: RoutePolicy
}

/** One request, from its arrival until its answer has left. Each stage of the flow is a function of it. */
export class Exchange {
  /** The tenant's own name, before any account or namespace is joined to it. */
  readonly tenantName: string | undefined
  readonly mode: Mode
  readonly room: Room
  readonly header: HeaderOf
  /** These two are read at once, since a handler may change its request's headers. */
  readonly hosts: Hosts
  readonly acceptEncoding: string | undefined
  /** Set once the request is parsed. */
  id: KeyId | undefined
  /** The fingerprint that the request would have at another URL. Set once it is parsed. */
  fingerprintAt: ((url: string) => string) | undefined
  /** False if the adapter has said that the response must not be replayed. */
  storesResponse = true
  /** Only for an observed response, which leaves as it is made. */
  copy: ResponseCopy | undefined

  constructor(
    readonly parts: RouteParts,
    readonly request: GuardedRequest,
    readonly caller: Caller,
    readonly route: string,
  ) {
    const name = tenantNameOf(caller.tenant)
    const holder = request.hold?.holder ?? { name: name ?? '', isStranger: name === undefined || caller.isStranger }
    this.tenantName = name
    this.mode = request.mode ?? parts.policy.modes.of(name, caller.unnamed?.hasFailed ?? false)
    this.room = new Room(parts.memory, holder, request.res, request.hold)
    // V8 puts a function that is written straight into a property in its old space, with the whole request behind it.
    const header: HeaderOf = (wanted) => request.header(wanted)
    this.header = header
    this.hosts = hostsOf(header)
    this.acceptEncoding = request.header('accept-encoding')
  }

  refuse(refusal: Refusal, id = this.id): StoredResponse {
    return refuse(this.parts, this.route, refusal, id)
  }

  /** Adds one to a count of the roll-out's report. */
  count(name: CountName): void {
    this.parts.reporter.count(this.subject, name)
  }

  /** Reports what is wrong with this request, and what became of it. `storedAs` names the record that it is part of. */
  report(finding: Finding, fate: 'refused' | 'let through', storedAs = this.id): void {
    const { engine, reporter } = this.parts
    this.count(finding)
    if (this.id && storedAs) reporter.list(this.subject, finding, this.id.key, storedAs)
    if (fate === 'refused') this.count('refused')
    else engine.events.emit({ type: 'let-through', route: this.route, finding })
  }

  private get subject(): Subject {
    const { tenantName } = this
    return {
      service: this.parts.engine.service.name,
      tenant: tenantName !== undefined && isStorableName(tenantName) ? tenantName : null,
      route: reportedRoute(this.route, this.request.url),
    }
  }
}

/** Words a refusal as the route's profile does, and tells the guard's listeners of it. */
export function refuse(parts: RouteParts, route: string, refusal: Refusal, id: KeyId | undefined): StoredResponse {
  const { events } = parts.engine
  if (refusal === parts.memory.busy) events.emit({ type: 'limited', limit: 'bufferedBytes', route })
  events.emit({ type: 'answered', route, answer: refusal.code, id: id && { tenant: id.tenant, key: id.key } })
  return renderRefusal(parts.policy.profile, refusal)
}
