import { Markers } from '../../src/gateway/tenants/markers.js'

/** The request as the gateway hands it to this guard when its tenant is an API key. */
export function underApiKey(guard, request) {
  const markers = new Markers(guard.engine)
  return { ...request, afterClaim: (claim) => markers.afterClaim(claim, request.header) }
}
