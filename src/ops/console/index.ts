import '../../engine/bundled-require.js'

export { type Admin, type AdminOptions, startAdmin } from './admin.js'
export { createMetrics, type MetricsOptions } from './metrics.js'
export type { Operator } from './operators.js'
