// `unavez/adapter`: all that an adapter needs. Our own adapters import nothing else of unavez.

export type { InTransaction } from '../../engine/work/operation.js'
export type { Guard } from '../../http/guard.js'
export { Collector, chunkPacer } from '../../http/memory/collector.js'
export { segmentsIn } from '../../http/path-key.js'
export type { StoredResponse } from '../../http/response.js'
export type { BodyReading, GuardedRequest } from '../../http/route.js'
export { type Author, deliberateStatusOf, HANDLER } from '../../http/run/outcome.js'
export { type Delivery, Pass, Run } from '../../http/run/run.js'
export { Authorship } from './authorship.js'
export { finishFetch, fromFetchRequest, toFetchResponse } from './fetch.js'
export { HeldResponse, mayStart, send } from './held-response.js'
export { divide, watchMember } from './members.js'
export { BodyCopy, NodeRequest, type Parsed, parsedOrCopied } from './node-request.js'
export { type Middleware, runOnion } from './onion.js'
export { OwnResponse } from './own-response.js'
export {
  asWrapper,
  type Begin,
  checkHandlers,
  isSafeMethod,
  isWrapper,
  needsWholePattern,
  operationOf,
  prepare,
  type RouteOptions,
  unseenBody,
} from './prepare.js'
export { SharedResponse } from './shared-response.js'
export { type Speaker, Speakers } from './speakers.js'
export {
  AppGuard,
  type AppOptions,
  beforeReplay,
  isBroad,
  isDeclared,
  isMiddleware,
  isOnlyOnTheWay,
  type RouteShape,
  RoutesGuard,
  refusalOf,
  Visit,
} from './whole-app.js'
