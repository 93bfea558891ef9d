#include "cudnn/conv_plan.h"

#include <algorithm>

namespace jax_cudnn::conv {

// Remembers its first error, so that a chain of calls needs one check, at Finalize.
class BackendObject {
 public:
  explicit BackendObject(cudnnBackendDescriptorType_t type)
      : status_(cudnnBackendCreateDescriptor(type, &descriptor_)) {}
  BackendObject(const BackendObject&) = delete;
  BackendObject& operator=(const BackendObject&) = delete;
  ~BackendObject() {
    if (descriptor_) cudnnBackendDestroyDescriptor(descriptor_);
  }

  BackendObject& Set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const void* values,
                     int64_t count = 1) {
    if (status_ == CUDNN_STATUS_SUCCESS) status_ = cudnnBackendSetAttribute(descriptor_, name, type, count, values);
    return *this;
  }
  BackendObject& Set(cudnnBackendAttributeName_t name, int64_t value) { return Set(name, CUDNN_TYPE_INT64, &value); }
  BackendObject& Set(cudnnBackendAttributeName_t name, const std::vector<int64_t>& values) {
    return Set(name, CUDNN_TYPE_INT64, values.data(), values.size());
  }
  BackendObject& Set(cudnnBackendAttributeName_t name, const BackendPtr& part) {
    return Keep(part).Set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &part->descriptor_);
  }
  BackendObject& Keep(const BackendPtr& part) {
    parts_.push_back(part);
    return *this;
  }
  cudnnStatus_t Finalize() { return status_ == CUDNN_STATUS_SUCCESS ? cudnnBackendFinalize(descriptor_) : status_; }
  cudnnBackendDescriptor_t descriptor() const { return descriptor_; }

 private:
  cudnnBackendDescriptor_t descriptor_ = nullptr;
  cudnnStatus_t status_;
  std::vector<BackendPtr> parts_;
};

namespace {

constexpr int64_t kTensorIds[] = {'x', 'w', 'y'};

struct OperationNames {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t tensors[3], convolution, alpha, beta;
};

constexpr OperationNames kOperations[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
};

BackendPtr MakeObject(cudnnBackendDescriptorType_t type) { return std::make_shared<BackendObject>(type); }

// cuDNN lists the channels second, wherever they are in memory.
cudnnStatus_t DescribeTensor(const Convolution& convolution, Pass which, BackendObject& tensor) {
  std::vector<int64_t> shape = convolution.shapes[which], strides(shape.size(), 1);
  for (size_t i = shape.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * shape[i];
  for (auto* list : {&shape, &strides}) std::rotate(list->begin() + 1, list->end() - 1, list->end());
  return tensor.Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &convolution.type)
      .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .Set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, kTensorIds[which])
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, convolution.alignment)
      .Finalize();
}

ffi::Error DescribeGraph(cudnnHandle_t handle, const Convolution& convolution, BackendObject& graph) {
  const bool doubles = convolution.type == CUDNN_DATA_DOUBLE;
  const cudnnDataType_t sums = doubles ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT;
  const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  BackendPtr window = MakeObject(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  window->Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &sums)
      .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &mode)
      .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, convolution.strides.size())
      .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, convolution.padding)
      .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, convolution.padding)
      .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, convolution.dilation)
      .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, convolution.strides);
  RETURN_IF_ERROR(window->Finalize());

  const OperationNames& names = kOperations[convolution.pass];
  BackendPtr operation = MakeObject(names.type);
  for (Pass which : {kX, kW, kY}) {
    BackendPtr tensor = MakeObject(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    RETURN_IF_ERROR(DescribeTensor(convolution, which, *tensor));
    operation->Set(names.tensors[which], tensor);
  }
  operation->Set(names.convolution, window);
  for (const auto& [name, value] : {std::pair(names.alpha, 1.0), std::pair(names.beta, 0.0)}) {
    const float narrow = value;
    doubles ? operation->Set(name, CUDNN_TYPE_DOUBLE, &value) : operation->Set(name, CUDNN_TYPE_FLOAT, &narrow);
  }
  RETURN_IF_ERROR(operation->Finalize());

  graph.Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation).Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &handle);
  RETURN_IF_ERROR(graph.Finalize());
  return ffi::Error::Success();
}

bool IsAllowed(cudnnBackendNumericalNote_t note, const Convolution& convolution) {
  switch (note) {
    case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
    case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
    case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
    case CUDNN_NUMERICAL_NOTE_FFT:  // These two lose digits, and spread one NaN far beyond its window.
    case CUDNN_NUMERICAL_NOTE_WINOGRAD:
      return false;
    case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
      return convolution.type != CUDNN_DATA_FLOAT || convolution.tf32;
    default:
      return true;
  }
}

bool IsAllowed(const BackendObject& configuration, const Convolution& convolution) {
  BackendObject engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t descriptor = engine.descriptor();
  cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
  int64_t count = 0;
  return cudnnBackendGetAttribute(configuration.descriptor(), CUDNN_ATTR_ENGINECFG_ENGINE,
                                  CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &descriptor) == CUDNN_STATUS_SUCCESS &&
         cudnnBackendGetAttribute(descriptor, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                  std::size(notes), &count, notes) == CUDNN_STATUS_SUCCESS &&
         std::all_of(notes, notes + count, [&](auto note) { return IsAllowed(note, convolution); });
}

ffi::Error AppendEngines(const BackendPtr& graph, cudnnBackendHeurMode_t mode, const Convolution& convolution,
                         std::vector<BackendPtr>* engines) {
  BackendPtr heuristic = MakeObject(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic->Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &mode);
  RETURN_IF_ERROR(heuristic->Finalize());
  int64_t count = 0;
  RETURN_IF_ERROR(cudnnBackendGetAttribute(heuristic->descriptor(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                           CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, nullptr));
  if (count == 0) return ffi::Error::Success();
  std::vector<BackendPtr> found;
  std::vector<cudnnBackendDescriptor_t> descriptors;
  for (int64_t i = 0; i < count; ++i) {
    found.push_back(MakeObject(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
    descriptors.push_back(found.back()->Keep(heuristic).descriptor());
  }
  RETURN_IF_ERROR(cudnnBackendGetAttribute(heuristic->descriptor(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                           CUDNN_TYPE_BACKEND_DESCRIPTOR, count, &count, descriptors.data()));
  found.resize(std::min<size_t>(count, found.size()));
  for (const BackendPtr& engine : found) {
    if (IsAllowed(*engine, convolution)) engines->push_back(engine);
  }
  return ffi::Error::Success();
}

}  // namespace

ffi::Error ListEngines(cudnnHandle_t handle, const Convolution& convolution, std::vector<BackendPtr>* engines) {
  BackendPtr graph = MakeObject(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  RETURN_IF_ERROR(DescribeGraph(handle, convolution, *graph));
  AppendEngines(graph, CUDNN_HEUR_MODE_A, convolution, engines);  // It may fail where the fallback list still serves.
  ffi::Error error = AppendEngines(graph, CUDNN_HEUR_MODE_FALLBACK, convolution, engines);
  return engines->empty() ? error : ffi::Error::Success();
}

ffi::Error MakePlan(cudnnHandle_t handle, const BackendPtr& engine, Plan* plan) {
  BackendPtr object = MakeObject(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  object->Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &handle)
      .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine);
  RETURN_IF_ERROR(object->Finalize());
  int64_t count = 0;
  RETURN_IF_ERROR(cudnnBackendGetAttribute(object->descriptor(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                           CUDNN_TYPE_INT64, 1, &count, &plan->workspace_bytes));
  plan->object = object;
  return ffi::Error::Success();
}

ffi::Error Plan::Execute(cudnnHandle_t handle, Tensors tensors, void* workspace) const {
  BackendObject arguments(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  arguments.Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kTensorIds, tensors.size())
      .Set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, tensors.data(), tensors.size())
      .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &workspace);
  RETURN_IF_ERROR(arguments.Finalize());
  RETURN_IF_ERROR(cudnnBackendExecute(handle, object->descriptor(), arguments.descriptor()));
  return ffi::Error::Success();
}

}  // namespace jax_cudnn::conv
