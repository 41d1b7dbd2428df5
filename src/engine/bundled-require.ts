/**
 * Import this before a CommonJS package, such as `pg`. In an ES module bundle, esbuild gives such a package a `require`
 * that throws "Dynamic require is not supported" unless there is a global one. Anywhere else, this does nothing.
 */
import { createRequire } from 'node:module'
import { resolve } from 'node:path'

try {
  if (typeof require === 'function') require('node:os')
} catch {
  globalThis.require = createRequire(resolve(process.argv[1] ?? 'bundle.js'))
}
